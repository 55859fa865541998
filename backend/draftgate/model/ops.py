"""The steps between a layer's matrix products, in plain torch: the CPU's path, and the reference
that the fused kernels are tested against."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

PAGE_SIZE = 16


class Span(NamedTuple):
    tokens: slice  # one row's part of the flat tokens
    cells: Tensor  # [length], its cache cells in order, the new ones included
    visible: Tensor | None  # [count, length] bool; None if it has one new token, which sees all


@dataclass(frozen=True)
class Layout:
    """Where a pass's flat tokens stand in their sequences and in the cache."""

    positions: Tensor  # [tokens]
    cells: Tensor  # [tokens], page * PAGE_SIZE + offset, or -1 for padding
    firsts: Tensor  # [rows], each row's first index among the flat tokens
    starts: Tensor  # [rows]
    counts: Tensor  # [rows]
    pages: Tensor  # [rows, pages]
    width: int  # no row has more tokens

    @cached_property
    def spans(self) -> list[Span]:
        spans = []
        offsets = torch.arange(PAGE_SIZE, device=self.pages.device)
        rows = torch.stack([self.firsts, self.starts, self.counts], 1).tolist()
        for pages, (first, start, count) in zip(self.pages, rows, strict=True):
            if count:
                cells = (pages[:, None] * PAGE_SIZE + offsets).flatten()[: start + count]
                visible = cells.new_ones(count, len(cells), dtype=torch.bool).tril(start)
                spans.append(Span(slice(first, first + count), cells, visible if count > 1 else None))
        return spans


class HeadNorms(NamedTuple):
    query: Tensor  # [head_size]
    key: Tensor  # [head_size]


class Ops(Protocol):
    capturable: bool  # takes padding in place, and never reads a value back to the host

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """residual, update: [tokens, hidden]; weight: [hidden].

        Adds `update` to `residual` in place, and returns the sum's RMS norm.
        """

    def attend(
        self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, layout: Layout
    ) -> Tensor:
        """qkv: [tokens, heads + 2 kv_heads, head_size]; rope: [positions, 2, head_size / 2];
        cache: [cells, 2, kv_heads, head_size].

        Normalises and rotates, writes the cache, and returns [tokens, heads * head_size].
        """

    def gate(self, gate_up: Tensor) -> Tensor:
        """gate_up: [tokens, 2 * mlp]."""


class PlainOps:
    capturable = False

    def __init__(self, norm_eps: float) -> None:
        self._eps = norm_eps

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        if update is not None:
            residual += update
        return self._norm(residual, weight)

    def attend(
        self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, layout: Layout
    ) -> Tensor:
        kv_heads = cache.shape[2]
        heads = qkv.shape[1] - 2 * kv_heads
        if norms:
            qkv[:, :heads] = self._norm(qkv[:, :heads], norms.query)
            qkv[:, heads:-kv_heads] = self._norm(qkv[:, heads:-kv_heads], norms.key)
        cos, sin = rope[layout.positions].split(1, dim=1)
        low, high = qkv[:, :-kv_heads].chunk(2, -1)
        qkv[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        cache.index_copy_(0, layout.cells, qkv[:, heads:].unflatten(1, (2, kv_heads)))

        # A row at a time, so that each reads its own tokens and no padding.
        attended = []
        for span in layout.spans:
            keys, values = cache.index_select(0, span.cells).permute(1, 2, 0, 3).split(1)
            queries = qkv[None, span.tokens, :heads].transpose(1, 2)
            mixed = scaled_dot_product_attention(
                queries, keys, values, span.visible, enable_gqa=heads > kv_heads
            )
            attended.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return silu(gate) * up

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        """values: [..., size]; weight: [size]."""
        wide = values.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._eps)
        return (wide * scale).to(values.dtype) * weight
