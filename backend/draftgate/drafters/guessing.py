"""The base of drafters that work on the host, and give tokens with no distribution."""

from abc import abstractmethod

from draftgate.drafters.protocol import Drafter, DraftInputs, Proposal, SequenceView
from draftgate.verify.rejection_sampler import RejectionSampler


class GuessingDrafter(Drafter):
    @abstractmethod
    def guess(self, sequence: SequenceView, most: int) -> list[tuple[int, float]]:
        """Up to `most` next tokens, each with its rejection probability. Called several times a round."""

    def rejection_probs(self, sequence: SequenceView, most: int) -> list[float]:
        return [rejection_prob for _, rejection_prob in self._fitting(sequence, most)]

    def guesses(self, sequence: SequenceView) -> list[int]:
        return [token for token, _ in self._fitting(sequence, sequence.k)]

    def propose(self, inputs: DraftInputs, sampler: RejectionSampler) -> Proposal:
        return Proposal(inputs.guesses[:, : inputs.width] * inputs.k.sign()[:, None], inputs.k)

    def _fitting(self, sequence: SequenceView, most: int) -> list[tuple[int, float]]:
        """The tokens that a grammar forces, and then as much of the guess as the grammar allows."""
        guess, constraint = self.guess(sequence, most), sequence.constraint
        if not constraint:
            return guess
        tokens, forced = [token for token, _ in guess], constraint.forced()[:most]
        fitting = constraint.allows(tokens) if tokens[: len(forced)] == forced else 0
        return [(token, 0.0) for token in forced] + guess[len(forced) : fitting]
