"""One round on the device: the drafts, one target pass, the verdict.

It waits for the host only if a request has a constraint, whose masks follow the drafts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftgate.drafters.protocol import Drafter, Followed, Proposal
from draftgate.engine.generation import Emitted, Generation, Outcome
from draftgate.engine.inputs import brief_of, target_inputs
from draftgate.engine.log_probs import Leaders, log_probs_of
from draftgate.engine.scheduler import Sequence
from draftgate.engine.update import Rejection
from draftgate.runners.protocol import Batch, Runner, Want
from draftgate.verify.brief import House
from draftgate.verify.referee import BY_SLOT, MakeReferee, Referee


class Launched(NamedTuple):
    """A round that the device may still be working on."""

    packed: Tensor  # [rows, columns], from `Referee.verdict`
    slots: int
    leaders: dict[int, Leaders]  # by row, for those that asked

    def outcomes(self) -> list[Outcome]:
        """The round's one read back to the host, which waits for it to end."""
        packed, end = self.packed.cpu().numpy(), len(BY_SLOT) * self.slots
        by_slot = packed[:, :end].reshape(len(packed), len(BY_SLOT), -1).transpose(0, 2, 1)
        rows: list[Outcome] = []
        for slots, (failed, k, *rest) in zip(
            by_slot.tolist(), packed[:, end:].tolist(), strict=True
        ):
            tokens = [
                Emitted(int(token), int(origin), log_prob, int(counted), charge, [])
                for token, origin, log_prob, counted, charge in slots
                if token >= 0
            ]
            if leaders := self.leaders.get(len(rows)):
                rivals = zip(tokens, leaders.read(), strict=False)
                tokens = [token._replace(rivals=each) for token, each in rivals]
            rejection = Rejection(int(rest[0]), rest[1:3], rest[3:]) if rest else None
            rows.append(Outcome(tokens, int(k), bool(failed), rejection))
        return rows


@dataclass(frozen=True)
class Speculator:
    target: Runner
    drafters: list[Drafter]
    house: House
    make_referee: MakeReferee

    def launch(self, generations: list[Generation], prefill: Batch | None) -> Launched:
        sequences, device = [each.sequence for each in generations], self.target.device
        referee = self.make_referee(brief_of(generations, self.house, device))
        proposals = self._propose(sequences, referee)
        inputs, extent = target_inputs(sequences, device)  # while a GPU is drafting

        drafts = max((each.tokens.shape[1] for each in proposals), default=0)
        # The last token, the drafts, and a placeholder for the bonus slot.
        block = torch.nn.functional.pad(inputs["last_token"], (0, drafts + 1))
        counts = torch.ones_like(inputs["starts"])
        for proposal in proposals:
            block[:, 1 : 1 + proposal.tokens.shape[1]] += proposal.tokens
            counts += proposal.counts
        batch = Batch(block[:, :-1], inputs["starts"], counts, inputs["pages"], extent, prefill)
        masks = referee.brief.masks
        # Read before the target's pass is launched, so that a GPU runs it while the masks are made.
        drafted = (
            torch.cat([counts[:, None], block[:, 1:]], 1).tolist() if masks.constraints else []
        )
        logits, hidden = self.target.forward(batch, Want.ALL)
        masks.reach({row: each[1 : each[0]] for row, each in enumerate(drafted)})
        packed = referee.verdict(logits, hidden, block[:, 1:], counts)
        leaders = {
            row: Leaders.of(log_probs_of(logits[row], self.house.vocab_size), count)
            for row, each in enumerate(generations)
            if (count := each.request.settings.top_logprobs)
        }
        return Launched(packed, drafts + 1, leaders)

    def _propose(self, sequences: list[Sequence], referee: Referee) -> list[Proposal]:
        proposals = []
        for drafter in self.drafters:
            rows: list[Followed | None] = [
                each if each.drafter is drafter else None for each in sequences
            ]
            if any(rows):
                proposals.append(drafter.propose(rows, referee))
        return proposals
