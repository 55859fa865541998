"""An EAGLE-3 head, which drafts from the target's own states.

At position p the head reads token p + 1 beside the target's state at p. So it follows a sequence
without its first token, and can start only once the target has read the prompt.
"""

from dataclasses import replace

from torch import Tensor

from draftgate.base.arrays import on_device, table
from draftgate.drafters.eagle.states import StatefulEagle
from draftgate.drafters.model import DraftModel
from draftgate.drafters.protocol import RECENT_TOKENS, DraftInputs, Followed, Kit
from draftgate.runners.pages import Chunk, Holding
from draftgate.runners.protocol import Batch, Want


class EagleDrafter(DraftModel):
    # Accepted drafts were read beside the head's guesses at the states, and are read again.
    step_width = RECENT_TOKENS
    _skips_forced = False  # each step makes the state that the next one reads

    def __init__(self, kit: Kit) -> None:
        # With one layer, a prompt costs too little to be worth sharing.
        super().__init__(replace(kit, prefix_reuse=False))
        assert isinstance(kit.head, StatefulEagle)
        self._head = kit.head

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return super().risks(sequence, most) if len(sequence.tokens) > 1 else []

    def graph_width(self, sequence: Followed) -> int:
        return max(super().graph_width(sequence), self._most_unread(sequence) - 1)

    def reserve(self, sequence: Followed) -> bool:
        if sequence not in self._holdings:
            self._holdings[sequence] = Holding([])
        holding = self._holdings[sequence]
        holding.tokens += sequence.tokens[len(holding.tokens) + 1 :]
        return super().reserve(sequence)

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        ready = [each for each in sequences if each.target.unread == 1]
        return {*sequences} - {*ready} | super().prefill(ready)

    def _read_chunks(self, chunks: list[Chunk], sequences: list[Followed]) -> None:
        device = self._runner.device
        batch, pages = (
            Batch.reading(chunks, device),
            table([each.target.pages for each in sequences]),
        )
        self._head.hand_over(batch, on_device({"pages": pages}, device)["pages"])
        self._runner.forward(batch, Want.NONE)

    def _first_step(self, inputs: DraftInputs, live: Tensor) -> Batch:
        batch = super()._first_step(inputs, live)
        self._head.hand_over(batch, inputs.target_pages)
        return batch

    def _unread(self, inputs: DraftInputs) -> Tensor:
        return super()._unread(inputs) - 1

    def _kept(self, read: Tensor, first: Batch) -> Tensor:
        return first.counts
