"""An EAGLE-3 head, which drafts from the target's own states.

At position p the head reads token p + 1 beside the target's state at p. So it follows a sequence
without its first token, and can start only once the target has read the prompt.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftgate.base.arrays import on_device
from draftgate.base.options import MAX_DRAFT_TOKENS
from draftgate.drafters.model import DraftModel
from draftgate.drafters.protocol import Followed, Kit
from draftgate.runners.pages import Holding


class Eagle(DraftModel):
    reads_target = True
    # Accepted drafts were read beside the head's guesses at the states, and are read again.
    _step_width = MAX_DRAFT_TOKENS + 1
    _skips_forced = False  # each step makes the state that the next one reads

    def __init__(self, kit: Kit) -> None:
        # With one layer, a prompt costs too little to be worth sharing.
        super().__init__(replace(kit, prefix_reuse=False))
        assert kit.relay is not None
        self._relay = kit.relay
        self._handed: dict[Followed, int] = {}  # positions that have the target's true state

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return super().risks(sequence, most) if len(sequence.tokens) > 1 else []

    def reserve(self, sequence: Followed) -> bool:
        holding = self._holdings.setdefault(sequence, Holding([]))
        holding.tokens += sequence.tokens[len(holding.tokens) + 1 :]
        return self.cache.grow(holding, len(sequence.tokens) + sequence.k)

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        ready = [each for each in sequences if each.target.unread == 1]
        if ready:
            cells = np.concatenate([self._new_cells(each) for each in ready], 1)
            self._relay.hand_over(on_device({"cells": cells}, self._runner.device)["cells"])
        return {*sequences} - {*ready} | super().prefill(ready)

    def _new_cells(self, sequence: Followed) -> NDArray[Any]:
        """[2, n]: where the states that the head lacks lie in the target's cache, and in its own."""
        holding, size = self._holdings[sequence], self.cache.capacity.page_size
        start, end = self._handed.get(sequence, 0), len(holding.tokens)
        self._handed[sequence], positions = end, np.arange(start, end)
        span = slice(start // size, -(-end // size))
        pages = np.array([sequence.target.pages[span], holding.pages[span]], np.int64)
        return pages[:, positions // size - span.start] * size + positions % size

    def commit(self, sequence: Followed, added: int) -> None:
        del self._read[sequence]
        self.cache.advance(self._holdings[sequence], self._handed[sequence])

    def release(self, sequence: Followed) -> None:
        self._handed.pop(sequence, None)
        super().release(sequence)
