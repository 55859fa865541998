"""torch's own matrix products, for a GPU and for a CPU that lacks our kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear = Callable[[Tensor], Tensor]  # [tokens, inputs] to [tokens, outputs]

# The logit of an id that a draft lacks. It is finite, so that a grammar may allow only such ids.
MISSING_LOGIT = -1e4


@dataclass(frozen=True)
class DenseLinear:
    """A `Linear` whose weights lie open, for a kernel that folds other steps into the product."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]

    def __call__(self, inputs: Tensor) -> Tensor:
        """inputs: [tokens, inputs]."""
        return linear(inputs, self.weight, self.bias)


def make_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Linear, int]:
    """weight: [outputs, inputs]; bias: [outputs]. Also returns the bytes that a product reads."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    return DenseLinear(weight, bias), weight.nbytes
