"""Linear layers on torch's own matrix multiplication, for a GPU or for a CPU without our kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] to [tokens, outputs]

# The logit for a token that a draft lacks. It is finite, because a grammar may allow only such tokens.
MISSING_LOGIT = -1e4


@dataclass(frozen=True)
class DenseLinear:
    """A `Linear` that exposes its weights, so that the folded kernels can read them."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]

    def __call__(self, inputs: Tensor) -> Tensor:
        """inputs: [tokens, inputs]."""
        return linear(inputs, self.weight, self.bias)


def make_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Linear, int]:
    """weight: [outputs, inputs]; bias: [outputs]. Returns the layer and its weight's size in bytes."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return DenseLinear(weight, bias), weight.nbytes
