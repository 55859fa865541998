"""An EAGLE-3 head, which drafts from the target's own states.

At position p the head reads token p + 1 beside the target's state at p. So it follows a sequence
without its first token, and can start only once the target has read the prompt.
"""

from dataclasses import replace

from torch import Tensor

from draftgate.base.arrays import on_device, table
from draftgate.drafters.eagle.states import StatefulEagle
from draftgate.drafters.model import DraftModel
from draftgate.drafters.protocol import RECENT_TOKENS, DrafterResources, DraftInputs, SequenceView
from draftgate.runners.pages import PageTable, PrefillChunk
from draftgate.runners.protocol import Batch, ReturnLogits


class EagleDrafter(DraftModel):
    # Accepted drafts were read beside the head's guesses at the states, and are read again.
    step_width = RECENT_TOKENS
    _skips_forced = False  # each step makes the state that the next one reads

    def __init__(self, resources: DrafterResources) -> None:
        # With one layer, a prompt costs too little to be worth sharing.
        super().__init__(replace(resources, prefix_reuse=False))
        assert isinstance(resources.head, StatefulEagle)
        self._head = resources.head

    def rejection_probs(self, sequence: SequenceView, most: int) -> list[float]:
        return super().rejection_probs(sequence, most) if len(sequence.tokens) > 1 else []

    def graph_width(self, sequence: SequenceView) -> int:
        return max(super().graph_width(sequence), self._most_unread(sequence) - 1)

    def reserve(self, sequence: SequenceView) -> bool:
        if sequence not in self._page_tables:
            self._page_tables[sequence] = PageTable([])
        page_table = self._page_tables[sequence]
        page_table.tokens += sequence.tokens[len(page_table.tokens) + 1 :]
        return super().reserve(sequence)

    def prefill(self, sequences: list[SequenceView]) -> set[SequenceView]:
        ready = [each for each in sequences if each.target_table.unread == 1]
        return {*sequences} - {*ready} | super().prefill(ready)

    def _read_chunks(self, chunks: list[PrefillChunk], sequences: list[SequenceView]) -> None:
        device = self._runner.device
        batch = Batch.for_prefill(chunks, device)
        pages = table([each.target_table.pages for each in sequences])
        self._head.hand_over(batch, on_device({"pages": pages}, device)["pages"])
        self._runner.forward(batch, ReturnLogits.NONE)

    def _first_step(self, inputs: DraftInputs, live: Tensor) -> Batch:
        batch = super()._first_step(inputs, live)
        self._head.hand_over(batch, inputs.target_pages)
        return batch

    def _unread(self, inputs: DraftInputs) -> Tensor:
        return super()._unread(inputs) - 1

    def _tokens_to_keep(self, read: Tensor, first: Batch) -> Tensor:
        return first.counts
