"""The base of drafters that work on the host, and give tokens with no distribution."""

from abc import abstractmethod

import numpy as np

from draftgate.base.arrays import on_device, table
from draftgate.drafters.protocol import Drafter, Followed, Proposal
from draftgate.verify.referee import Referee


class GuessingDrafter(Drafter):
    @abstractmethod
    def guess(self, sequence: Followed, most: int) -> list[tuple[int, float]]:
        """Up to `most` next tokens, each with its risk. It is asked more than once a round."""

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return [risk for _, risk in self._fitting(sequence, most)]

    def propose(self, rows: list[Followed | None], referee: Referee) -> Proposal:
        guesses = [[token for token, _ in self._fitting(row, row.k)] if row else [] for row in rows]
        arrays = {
            "tokens": table(guesses, max(row.k for row in rows if row)),
            "counts": np.array([len(each) for each in guesses]),
        }
        return Proposal(**on_device(arrays, referee.brief.device))

    def _fitting(self, sequence: Followed, most: int) -> list[tuple[int, float]]:
        """What a grammar forces, and then the guess for as long as the grammar allows it."""
        guess, constraint = self.guess(sequence, most), sequence.constraint
        if not constraint:
            return guess
        tokens, forced = [token for token, _ in guess], constraint.forced()[:most]
        fitting = constraint.allows(tokens) if tokens[: len(forced)] == forced else 0
        return [(token, 0.0) for token in forced] + guess[len(forced) : fitting]
