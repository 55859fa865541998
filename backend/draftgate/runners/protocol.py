"""The one seam between the engine and a model."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from draftgate.base.arrays import on_device, table
from draftgate.runners.pages import CacheCapacity, PassBounds, PrefillChunk

# The tokens that a draft step can read: the last one, and the one before, which the draft never saw
# if the previous round accepted everything.
DRAFT_STEP_WIDTH = 2


class ReturnLogits(Enum):
    """Which positions' logits a pass returns."""

    NONE = auto()  # prefill: only the cache is filled
    LAST = auto()  # a draft step: each row's last real token
    ALL = auto()  # a verify pass


@dataclass(frozen=True)
class Batch:
    """New tokens for some sequences. All tensors are int64, on the runner's device.

    A row attends to its cache below `starts` and overwrites it from there on, so a rollback is just
    a smaller start.
    """

    tokens: Tensor  # [rows, width], padded on the right
    starts: Tensor  # [rows], the position of each row's first token
    counts: Tensor  # [rows], its real tokens; a row with none is left untouched
    pages: Tensor  # [rows, pages], its cache pages in order, padded with 0
    extent: PassBounds | None = None  # given where reading it off the tensors would stall a GPU
    # For a runner that `mixes_prefill`: rows that only fill the cache, and come before these.
    prefill: "Batch | None" = None
    in_graph: bool = False  # the caller is capturing a graph of its own, and has padded the batch
    # For a prefill, what a runner would otherwise have to wait for the device to tell it.
    chunks: tuple[PrefillChunk, ...] = ()
    real_tokens: Tensor | None = None  # [tokens], their indices once `tokens` is flattened

    @classmethod
    def of(cls, tensors: dict[str, Tensor], extent: PassBounds | None = None) -> Self:
        """tensors: the four above, by name."""
        return cls(
            tensors["tokens"], tensors["starts"], tensors["counts"], tensors["pages"], extent
        )

    @classmethod
    def for_prefill(cls, chunks: list[PrefillChunk], device: torch.device) -> Self:
        arrays = {
            "tokens": table([each.tokens[start : start + size] for each, start, size in chunks]),
            "starts": np.array([chunk.start for chunk in chunks]),
            "counts": np.array([chunk.size for chunk in chunks]),
            "pages": table([chunk.page_table.pages for chunk in chunks]),
        }
        is_real = np.arange(arrays["tokens"].shape[1]) < arrays["counts"][:, None]
        sent = on_device(arrays | {"real_tokens": np.flatnonzero(is_real)}, device)
        return replace(cls.of(sent), chunks=tuple(chunks), real_tokens=sent["real_tokens"])

    def bounds(self) -> PassBounds:
        return self.extent or PassBounds.of(self.pages, int((self.starts + self.counts).max()))


class Output(NamedTuple):
    """What padding yields is arbitrary, NaN included. Both stay valid after later passes."""

    logits: Tensor  # [rows, 0 or 1 or width, head rows]
    hidden: Tensor | None = None  # [rows, width, taps * hidden]; only with ReturnLogits.ALL


class Runner(Protocol):
    device: torch.device
    capacity: CacheCapacity
    # True if passes that return logits read nothing back to the host, so that a CUDA graph can hold
    # them. Such a pass is padded: every row costs as much as the widest.
    capturable: bool
    # True if the runner computes `Batch.prefill` in the same pass, reading the weights once for both.
    mixes_prefill: bool

    def forward(self, batch: Batch, want: ReturnLogits) -> Output: ...

    def bytes_read(self, cached_tokens: int) -> int:
        """The least memory that a pass over so many cached tokens must read: its speed limit."""


class Capturable(Runner, Protocol):
    """A runner whose `forward`, where it is `capturable`, is these two in turn."""

    def body(self, batch: Batch, want: ReturnLogits) -> Output:
        """What a graph holds. Its result is for `finish` alone, and valid until the next pass."""

    def finish(self, held: Output, batch: Batch, want: ReturnLogits) -> Output:
        """`body` may have been given more rows and columns than this batch has, with no tokens."""
