"""Carries the target's states to an EAGLE-3 head, and the head's own from one step to the next.

States lie in tables with a row for each cell of a cache. So a reused prefix brings its states
along, and a pass of the head takes only integers, as any other pass does, and can be a graph.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftgate.model.decoder import EVERY_TOKEN
from draftgate.model.ops import PAGE_SIZE, BatchLayout, Ops
from draftgate.runners.protocol import Batch

if TYPE_CHECKING:
    from draftgate.drafters.eagle.network import EagleHead


class StatefulEagle:
    """The head with its two tables of states: a `HeadNetwork`."""

    def __init__(self, head: "EagleHead", cache_tokens: int) -> None:
        self._head, self.taps = head, head.settings.taps
        self.like, self.step_bytes, self.head = head.like, head.step_bytes, head.head
        self.rope_table, self.new_cache = head.architecture.rope_table, head.new_cache
        # Padding has the cell -1, and so writes to a last row that nobody needs.
        shape = cache_tokens + PAGE_SIZE, head.architecture.hidden_size
        self._of_target, self._for_head = head.like.new_empty(shape), head.like.new_zeros(shape)

    def keep(self, cells: Tensor, tapped: Mapping[int, Tensor]) -> None:
        """cells: [tokens], of the target's cache; tapped: each [tokens, hidden]."""
        self._of_target[cells] = self._head.fuse(tapped)

    def hand_over(self, batch: Batch, target_pages: Tensor) -> None:
        """Give the head the target's true states, at the positions that this pass of it will read.

        target_pages: [rows, pages], the same sequences' page tables in the target's cache.
        """
        width = batch.tokens.shape[1]
        layout = BatchLayout(self.like, batch.starts, batch.counts, batch.pages, width, padded=True)
        self._for_head[layout.cells] = self._of_target[replace(layout, pages=target_pages).cells]

    def __call__(
        self,
        tokens: Tensor,
        layout: BatchLayout,
        cache: Tensor,
        ops: Ops,
        taps: tuple[int, ...],
        wanted: Tensor | slice = EVERY_TOKEN,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """As `Decoder`, with its shapes. Only each row's last token may be wanted."""
        states = self._for_head[layout.cells]
        final, following = self._head.step(tokens, states, layout, cache[0], ops, wanted)
        if len(following):
            ends, counts = layout.starts + layout.counts, torch.sign(layout.counts)
            pages = pad(layout.pages, (0, 1))  # a timed pass may end with its last page
            after = replace(layout, starts=ends, counts=counts, pages=pages, width=1, padded=True)
            self._for_head[after.cells] = following
        return final, {}
