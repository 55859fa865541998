"""The runner for a compiled graph. Its KV cache is linear: each sequence has a slot, which is a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftgate.model.architecture import Architecture
from draftgate.runners.compiled.interface import (
    UPDATED,
    GraphSession,
    OptimizationProfile,
    cache_cells,
    cache_names,
)
from draftgate.runners.compiled.manifest import Manifest
from draftgate.runners.pages import CacheCapacity
from draftgate.runners.protocol import DRAFT_STEP_WIDTH, Batch, Output, ReturnLogits

_LENGTH_STEP = 64


@dataclass(frozen=True)
class _Shape:
    profile: OptimizationProfile
    rows: int
    width: int
    length: int

    @property
    def picked(self) -> int:
        return self.width if self.profile is OptimizationProfile.VERIFY else 1


class SlotRunner:
    mixes_prefill = False

    def __init__(
        self,
        session: GraphSession,
        architecture: Architecture,
        manifest: Manifest,
        weights: dict[str, Tensor],
        slots: int,
        context: int,
        tapped: bool,
    ) -> None:
        """weights: as `weight_shapes` names and shapes them, on the session's device."""
        self.device, self.capturable = session.device, session.capturable
        self.capacity = CacheCapacity(page_size=context, pages=slots, context=context)
        self._session, self._architecture, self._manifest = session, architecture, manifest
        self._tapped = tapped
        self._cells = cache_cells(manifest.ranges)
        dtype = weights["embedding"].dtype
        cos, sin = architecture.rope_table(self._cells).to(self.device, dtype).unbind(1)
        self._constants = weights | {"rope_cos": cos.contiguous(), "rope_sin": sin.contiguous()}
        # Zeroed, because attention still multiplies a masked value by 0, so the value must be finite.
        slot_shape = architecture.kv_heads, self._cells, architecture.head_size
        self._cache = _zeros((2 * architecture.layers, slots, *slot_shape), dtype, self.device)

        # Every shape uses the front of the same buffers, so the addresses in a bound call never change.
        ranges = manifest.ranges
        largest = [
            self._layout(
                _Shape(OptimizationProfile.PREFILL, 1, ranges.prefill_tokens, self._cells)
            ),
            self._layout(
                _Shape(OptimizationProfile.VERIFY, slots, ranges.verify_tokens, self._cells)
            ),
        ]
        self._buffers = {
            name: _zeros((max(math.prod(each[name][0]) for each in largest),), kind, self.device)
            for name, (_, kind) in largest[0].items()
        }
        self._calls: dict[_Shape, Callable[[], None]] = {}

    def bytes_read(self, cached_tokens: int) -> int:
        unread = {"rope_cos", "rope_sin"} | ({"embedding"} if "head" in self._constants else set())
        weights = (each for name, each in self._constants.items() if name not in unread)
        return sum(each.nbytes for each in weights) + cached_tokens * self._cache[:, 0, :, 0].nbytes

    def forward(self, batch: Batch, want: ReturnLogits) -> Output:
        if want is ReturnLogits.NONE:
            self._prefill(batch)
            return Output(self._cache.new_empty(len(batch.tokens), 0, 0))
        return self.finish(self.body(batch, want), batch, want)

    def body(self, batch: Batch, want: ReturnLogits) -> Output:
        """Runs the graph. The result has a row for each slot, and `finish` restores the batch's order."""
        extent = batch.bounds()
        rows, width = min(extent.pages, self.capacity.pages), batch.tokens.shape[1]
        is_step = want is ReturnLogits.LAST and width <= DRAFT_STEP_WIDTH
        profile = OptimizationProfile.STEP if is_step else OptimizationProfile.VERIFY
        shape = _Shape(profile, rows, width, min(_rounded(extent.length), self._cells))

        # Reorder the rows by slot. Rows with no tokens go to an extra slot, which is dropped.
        slot = batch.pages[:, 0].masked_fill(batch.counts == 0, rows)

        def by_slot(values: Tensor) -> Tensor:
            return values.new_zeros(rows + 1, *values.shape[1:]).index_copy_(0, slot, values)[:rows]

        views = self._fill(
            shape, by_slot(batch.tokens), by_slot(batch.starts), by_slot(batch.counts)
        )
        if shape not in self._calls:
            self._calls[shape] = self._bind(shape, views, first_slot=0)
        self._calls[shape]()
        tapped = self._tapped and want is ReturnLogits.ALL
        return Output(views["logits"], views["hidden"] if tapped else None)

    def finish(self, held: Output, batch: Batch, want: ReturnLogits) -> Output:
        # Indexing copies, which frees the buffers for the next pass.
        own = batch.pages[:, 0].clamp(max=len(held.logits) - 1), slice(batch.tokens.shape[1])
        logits = held.logits[own]
        if want is ReturnLogits.LAST and logits.shape[1] > 1:
            logits = logits.take_along_dim((batch.counts - 1).clamp(min=0)[:, None, None], 1)
        return Output(logits, None if held.hidden is None else held.hidden[own])

    def _prefill(self, batch: Batch) -> None:
        """Prefills one row at a time, so that no row is padded to the length of another."""
        step = self._manifest.ranges.prefill_tokens
        rows = [(page_table.pages[0], start, size) for page_table, start, size in batch.chunks]
        rows = rows or torch.stack([batch.pages[:, 0], batch.starts, batch.counts], 1).tolist()
        for tokens, (slot, start, count) in zip(batch.tokens, rows, strict=True):
            for done in range(0, count, step):
                width = min(step, count - done)
                length = min(_rounded(start + done + width), self._cells)
                shape = _Shape(OptimizationProfile.PREFILL, rows=1, width=width, length=length)
                starts, counts = tokens.new_full([1], start + done), tokens.new_full([1], width)
                views = self._fill(shape, tokens[None, done : done + width], starts, counts)
                self._bind(shape, views, slot)()

    def _fill(
        self, shape: _Shape, tokens: Tensor, starts: Tensor, counts: Tensor
    ) -> dict[str, Tensor]:
        """tokens: [rows, width]; starts, counts: [rows]. Returns the pass's views of the buffers."""
        views = {
            name: self._buffers[name][: math.prod(size)].view(size)
            for name, (size, _) in self._layout(shape).items()
        }
        column = torch.arange(shape.width, device=self.device)
        positions = starts[:, None] + column
        visible = torch.arange(shape.length, device=self.device) <= positions[..., None]
        views["tokens"].copy_(tokens)
        views["positions"].copy_(positions)
        views["mask"].copy_(visible[:, None])
        # An idle slot may belong to a request outside this pass, so it must not be overwritten.
        past_the_context = self._manifest.ranges.max_model_len
        views["write_at"].copy_(starts.masked_fill(counts == 0, past_the_context))
        last = (counts[:, None] - 1).clamp(min=0)
        views["picks"].copy_(column if shape.profile is OptimizationProfile.VERIFY else last)
        return views

    def _bind(self, shape: _Shape, views: dict[str, Tensor], first_slot: int) -> Callable[[], None]:
        rows = self._cache[:, first_slot : first_slot + shape.rows]
        caches = dict(zip(cache_names(self._architecture), rows, strict=True))
        outputs = {name: view for name, view in views.items() if name in ("logits", "hidden")}
        inputs = {name: view for name, view in views.items() if name not in outputs}
        outputs |= {name + UPDATED: cache for name, cache in caches.items()}
        return self._session.bind(shape.profile, inputs | caches | self._constants, outputs)

    def _layout(self, shape: _Shape) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        rows, width, picked, dtype = shape.rows, shape.width, shape.picked, self._cache.dtype
        layout = {
            "tokens": ((rows, width), torch.int64),
            "positions": ((rows, width), torch.int64),
            "write_at": ((rows,), torch.int64),
            "mask": ((rows, 1, width, shape.length), torch.bool),
            "picks": ((rows, picked), torch.int64),
            "logits": ((rows, picked, self._architecture.vocab_size), dtype),
        }
        if self._manifest.hidden_layer is not None:
            layout["hidden"] = (rows, picked, self._architecture.hidden_size), dtype
        return layout


def _rounded(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy's zeros cost no memory until they are written to, and most of a linear cache never is.
    raw = torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8))
    return raw.view(dtype).view(shape)
