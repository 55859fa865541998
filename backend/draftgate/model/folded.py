"""Fewer launches for a small pass, which waits on their number more than on memory.

The norms, the activation and the residual sums are folded into the matrix products, so a layer is
six launches in place of nine. Where attention would leave most of the GPU idle, it is split over the
context, for one more. Its speed has never been measured, so it is off unless asked for.
"""

from typing import TypeGuard

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.model import folded_kernels
from draftgate.model.fused import SMALLEST_DOT, FusedOps
from draftgate.model.linear import Dense, Linear
from draftgate.model.ops import PAGE_SIZE, Layout

_MOST_TOKENS = 32  # a program holds them all, and beyond a few cuBLAS's tiling should win
_PROGRAMS_TO_FILL = 128  # about the multiprocessors of a large GPU
_MOST_SPLITS, _KEYS_PER_SPLIT = 8, 64


def _folds(by: Linear, tokens: int) -> TypeGuard[Dense]:
    return isinstance(by, Dense) and tokens <= _MOST_TOKENS


class FoldedOps(FusedOps):
    def project(self, residual: Tensor, update: Tensor | None, norm: Tensor, by: Linear) -> Tensor:
        if update is not None or not _folds(by, len(residual)):
            return super().project(residual, update, norm, by)
        return self._product(residual, by, residual.new_empty(len(residual), len(by.weight)), norm)

    def expand(self, residual: Tensor, update: Tensor | None, norm: Tensor, by: Linear) -> Tensor:
        if update is not None or not _folds(by, len(residual)):
            return super().expand(residual, update, norm, by)
        out = residual.new_empty(len(residual), len(by.weight) // 2)
        return self._product(residual, by, out, norm)

    def contract(self, residual: Tensor, inputs: Tensor, by: Linear) -> Tensor | None:
        if not _folds(by, len(residual)):
            return super().contract(residual, inputs, by)
        self._product(inputs, by, residual, norm=None)
        return None

    def _product(self, inputs: Tensor, by: Dense, out: Tensor, norm: Tensor | None) -> Tensor:
        """inputs: [tokens, inputs]; out: [tokens, outputs]; norm: [inputs].

        With no norm the result is added to `out`. An `out` of half the weight's rows is gated.
        """
        (tokens, size), outputs = inputs.shape, out.shape[1]
        block = 32 if outputs >= 32 * _PROGRAMS_TO_FILL else SMALLEST_DOT
        folded_kernels.product[(cdiv(outputs, block),)](
            inputs,
            inputs if norm is None else norm,
            by.weight,
            inputs if by.bias is None else by.bias,
            out,
            tokens,
            self._eps,
            INPUTS=size,
            OUTPUTS=outputs,
            NORM=norm is not None,
            BIAS=by.bias is not None,
            GATE=outputs != len(by.weight),
            ADD=norm is None,
            BLOCK_TOKENS=max(SMALLEST_DOT, next_power_of_2(tokens)),
            BLOCK_INPUTS=256 // inputs.element_size(),
            BLOCK_OUTPUTS=block,
        )
        return out

    def _mix(self, qkv: Tensor, cache: Tensor, layout: Layout, out: Tensor) -> None:
        # From shapes alone, since a graph cannot look at the lengths.
        programs = len(layout.starts) * len(cache) // 2
        longest = layout.pages.shape[1] * PAGE_SIZE
        wanted = min(_MOST_SPLITS, _PROGRAMS_TO_FILL // programs, longest // _KEYS_PER_SPLIT)
        if wanted < 2 or len(qkv) > _MOST_TOKENS:
            super()._mix(qkv, cache, layout, out)
            return
        splits, size = next_power_of_2(wanted), qkv.shape[2]
        parts = qkv.new_empty(out.numel() // size, splits, size + 1, dtype=torch.float32)
        self._launch_attention(qkv, cache, layout, parts, splits)
        folded_kernels.merge[(len(parts),)](
            parts, out, SIZE=size, BLOCK_SIZE=next_power_of_2(size), SPLITS=splits, num_warps=1
        )
