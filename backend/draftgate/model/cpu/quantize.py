"""A matrix to int8, in a way that survives the few huge channels in a model's activations.

Smoothing divides such a channel and multiplies its weights, and a Hadamard rotation then spreads
what is left over a group. Neither changes the product. product.cpp does the same to each input row.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from draftgate.model.cpu.matrix import GROUP, RUN, Int8Matrix

ROWS_AT_ONCE = 512  # so that no matrix is ever whole in float32
LONGEST_WEIGHTS = 206  # product.cpp says why. Rounding 16 numbers adds at most 2 to their length
# A channel that the sample left quiet may not stay so. None counts as quieter than this share
# of the median channel's power.
_QUIETEST = 0.5


def quantize(weight: Tensor, sample: Tensor) -> Int8Matrix:
    """weight: [outputs, inputs], of any float type; sample: [tokens, inputs], typical inputs."""
    padding = -weight.shape[1] % GROUP
    sample = sample.float()
    balance = (_power(sample) / _power(weight)) ** 0.25
    balance /= balance.median()
    integers = sample.new_empty(len(weight), weight.shape[1] + padding, dtype=torch.int8)
    scales = sample.new_empty(len(weight))
    for rows, into, scale in zip(
        *(each.split(ROWS_AT_ONCE) for each in (weight, integers, scales)), strict=True
    ):
        rotated = rotate(pad(rows.float() * balance, (0, padding)))
        low, high = rotated.aminmax(dim=1)
        longest = summed_together(rotated.square()).amax(1).sqrt()
        reach = torch.maximum(torch.maximum(-low, high) / 127, longest / (LONGEST_WEIGHTS - 2))
        scale.copy_(reach.clamp(min=1e-18))
        into.copy_(rotated.div_(scale[:, None]).round_())
    # Both sides were rotated without scaling, which multiplied their product by GROUP.
    return Int8Matrix(integers, scales / GROUP, pad(1 / balance, (0, padding)))


def summed_together(values: Tensor) -> Tensor:
    """values: [rows, whole groups]. Totals each set of 16 that the kernel adds up in 16 bits."""
    by_place = values.view(len(values), -1, RUN // 4, 4).sum(2)
    return (by_place[..., ::2] + by_place[..., 1::2]).flatten(1)


def rotate(values: Tensor) -> Tensor:
    """values: [rows, whole groups]."""
    return (values.reshape(-1, GROUP) @ _hadamard()).view(values.shape)


def _power(values: Tensor) -> Tensor:
    """values: [rows, channels]. Rows are scaled one by one later, so each counts the same here."""
    power = values.new_zeros(values.shape[1], dtype=torch.float32)
    for rows in values.split(ROWS_AT_ONCE):
        power += normalize(rows.float(), dim=1).square_().nan_to_num_(0).sum(0)
    return power + _QUIETEST * power.median() + 1e-6 * power.mean() + 1e-30


@cache
def _hadamard() -> Tensor:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < GROUP:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix)
