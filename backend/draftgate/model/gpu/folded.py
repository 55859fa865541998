"""Folded kernels, for small passes whose time goes to kernel launches more than to memory reads.

The norms, the activation and the residual additions run inside the matrix multiplications, which saves
three launches a layer. Whether that beats cuBLAS depends on the GPU, so start-up times both.
"""

from typing import TypeGuard

from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.model.gpu import folded_kernels
from draftgate.model.gpu.attention import SMALLEST_DOT
from draftgate.model.gpu.fused import FusedOps
from draftgate.model.linear import DenseLinear, Linear

_PROGRAMS_TO_FILL = 128  # about the multiprocessors of a large GPU


class FoldedOps(FusedOps):
    most_tokens = 32  # each program handles all the tokens

    def norm_linear(
        self, residual: Tensor, update: Tensor | None, norm: Tensor, by: Linear
    ) -> Tensor:
        if update is not None or not self._folds(by, len(residual)):
            return super().norm_linear(residual, update, norm, by)
        return self._product(residual, by, residual.new_empty(len(residual), len(by.weight)), norm)

    def norm_gated_linear(
        self, residual: Tensor, update: Tensor | None, norm: Tensor, by: Linear
    ) -> Tensor:
        if update is not None or not self._folds(by, len(residual)):
            return super().norm_gated_linear(residual, update, norm, by)
        out = residual.new_empty(len(residual), len(by.weight) // 2)
        return self._product(residual, by, out, norm)

    def residual_linear(self, residual: Tensor, inputs: Tensor, by: Linear) -> Tensor | None:
        if not self._folds(by, len(residual)):
            return super().residual_linear(residual, inputs, by)
        self._product(inputs, by, residual, norm=None)
        return None

    def _product(self, inputs: Tensor, by: DenseLinear, out: Tensor, norm: Tensor | None) -> Tensor:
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

    def _folds(self, by: Linear, tokens: int) -> TypeGuard[DenseLinear]:
        return isinstance(by, DenseLinear) and tokens <= self.most_tokens
