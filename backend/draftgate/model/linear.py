"""Matrix products, and the only place that touches torch's private CPU operators.

Speculation pays only if six rows cost about as much as one. With a plain float32 product on a CPU
they cost four times as much; with weights packed ahead of time, hardly more.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] to [tokens, outputs]
Packer = Callable[[Tensor, Tensor | None], Linear]

# Half of float16's smallest step. Only values under 2**-17 move at all on the way from bfloat16.
_HALF_ROUNDING = 2.0**-25

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dense:
    """A `Linear` whose weights lie open, for a kernel that folds other steps into the product."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]

    def __call__(self, inputs: Tensor) -> Tensor:
        """inputs: [tokens, inputs]."""
        return linear(inputs, self.weight, self.bias)


def make_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Linear, int]:
    """weight: [outputs, inputs]; bias: [outputs]. Also returns the bytes that a product reads."""
    stored_narrow = weight.element_size() == 2
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if weight.device.type == "cpu" and dtype == torch.float32:
        if _works(_fbgemm) and _fits_half(weight, stored_narrow):
            return _fbgemm(weight, bias), weight.nbytes // 2
        if _works(_onednn):
            return _onednn(weight, bias), weight.nbytes
    return plain_linear(weight, bias, dtype)


def plain_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Linear, int]:
    """As `make_linear`, with no packing."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return Dense(weight, bias), weight.nbytes


def _fits_half(weight: Tensor, stored_narrow: bool) -> bool:
    """weight: [outputs, inputs]."""
    if stored_narrow:
        low, high = torch.aminmax(weight)
        return bool(max(-low, high) <= torch.finfo(torch.float16).max)
    return bool((weight.half() - weight).abs().max() <= _HALF_ROUNDING)


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Linear:
    """weight: [outputs, inputs]; bias: [outputs]. Stored in 16 bits, multiplied in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default.op  # past a Python wrapper
    return lambda inputs: multiply(inputs, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    """weight: [outputs, inputs]; bias: [outputs]."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


@cache
def _works(packer: Packer) -> bool:
    """Private operators come and go with the build and the processor, so try before trusting."""
    weight, inputs = torch.arange(24.0).view(3, 8), torch.arange(16.0).view(2, 8)
    try:
        return torch.equal(
            packer(weight, weight[:, 0].clone())(inputs), linear(inputs, weight, weight[:, 0])
        )
    except (AttributeError, RuntimeError) as error:
        _log.info("%s is not available: %s", packer.__name__, error)
        return False
