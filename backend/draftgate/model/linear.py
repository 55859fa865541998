"""torch's own matrix products, for a GPU and for a CPU that lacks our kernels.

Speculation pays only if six rows cost about as much as one. With a plain float32 product on a CPU
they cost four times as much; with FBGEMM's packed weights, hardly more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] to [tokens, outputs]

# The logit of an id that a draft lacks. It is finite, so that a grammar may allow only such ids.
NEVER = -1e4
# Half of float16's smallest step. Only values under 2**-17 move at all on the way from bfloat16.
_HALF_ROUNDING = 2.0**-25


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
    on_cpu = weight.device.type == "cpu" and dtype == torch.float32
    if on_cpu and _fbgemm_works() and _fits_half(weight, stored_narrow):
        return _fbgemm(weight, bias), weight.nbytes // 2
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


@cache
def _fbgemm_works() -> bool:
    """Private operators come and go with the build and the processor, so try before trusting."""
    weight, inputs = torch.arange(24.0).view(3, 8), torch.arange(16.0).view(2, 8)
    try:
        return torch.equal(_fbgemm(weight, None)(inputs), linear(inputs, weight))
    except (AttributeError, RuntimeError):
        return False
