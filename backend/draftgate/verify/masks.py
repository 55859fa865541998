"""A round's token masks. The host works out each slot's, from the drafts before it."""

from collections.abc import Mapping
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from draftgate.base.arrays import on_device
from draftgate.text.bitmask import WORD_BITS, is_single, words_for
from draftgate.text.constraint import Constraint


class Masks:
    def __init__(
        self, constraints: Mapping[int, Constraint], shape: tuple[int, int, int], on: torch.device
    ) -> None:
        """`constraints` are by row, and shape is (rows, slots, vocab). With none, it holds nothing."""
        rows, slots, self._vocab_size = shape
        size = rows if constraints else 0, slots
        self.constraints, self._known = constraints, dict.fromkeys(constraints, 0)
        self.host_forced = np.zeros(size, np.bool_)  # the slot allows one token only
        self.forced = torch.empty(size, dtype=torch.bool, device=on)
        self.bits = torch.empty((*size, words_for(shape[2])), dtype=torch.int32, device=on)
        if constraints:
            self.bits.fill_(-1)
        self._rows: list[int] | slice = slice(None)

    def select(self, rows: list[int]) -> Self:
        """A view of some rows. It sees the masks that are made later, and makes none itself."""
        view = copy(self)
        view._rows = rows
        return view

    def forced_slots(self, slots: int) -> Tensor:
        """[rows, slots] bool: the mask allows one token only."""
        return self.forced[self._rows, :slots]

    def compute(self, drafts: Mapping[int, list[int]]) -> None:
        """Computes the masks of the given rows, up to the slot that follows their drafts."""
        places = [
            (row, slot)
            for row in drafts.keys() & self.constraints.keys()
            for slot in range(self._known[row], len(drafts[row]) + 1)
        ]
        if not places:
            return
        bits = np.stack([self.constraints[row].mask(drafts[row][:slot]) for row, slot in places])
        for (row, slot), mask in zip(places, bits, strict=True):
            self._known[row], self.host_forced[row, slot] = slot + 1, is_single(mask)
        arrays = {"at": np.array(places), "bits": bits.view(np.int32), "forced": self.host_forced}
        sent = on_device(arrays, self.bits.device)
        self.bits[sent["at"].unbind(1)] = sent["bits"]
        self.forced.copy_(sent["forced"])

    def apply(self, logits: Tensor, first_slot: int) -> Tensor:
        """logits: [rows, n, vocab], for the slots from that one on."""
        if not self.constraints:
            return logits
        words = self.bits[self._rows, first_slot : first_slot + logits.shape[1], :, None]
        allowed = (words >> torch.arange(WORD_BITS, dtype=words.dtype, device=words.device)) & 1
        return logits.masked_fill(allowed.flatten(2)[..., : self._vocab_size] == 0, -torch.inf)
