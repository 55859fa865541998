"""SecureSD: how far a token may lean from lossless verification towards the request's rule."""

import math

import torch
from torch import Tensor

# All three schedules are min(1, j / (L + 1)) ** exponent. `power` takes the request's gamma.
EXPONENTS = {"step": math.inf, "linear": 1.0}
DECISIVE = 0.9  # a position is a decision if the target gives its best token less than this
DICTATED = -1  # a mask or a bias chose the token, not the target, so the window restarts after it


def positions(strict_position: Tensor, window_steps: Tensor) -> Tensor:
    """Returns each slot's position in the strict window, from 1: SecureSD's j.

    strict_position: [rows, 1]; window_steps: [rows, slots], each 1, 0 or DICTATED.
    """
    count = strict_position + window_steps.clamp(min=0).cumsum(1)
    return (count - count.where(window_steps == DICTATED, 0).cummax(1).values).clamp(min=1)


def leniency(position: Tensor, strict_tokens: Tensor, exponent: Tensor, floor: Tensor) -> Tensor:
    """The paper's eta: 0 is lossless, 1 is the bare rule.

    position: [rows, slots], counted from 1 since the answer began or was last re-armed.
    strict_tokens, exponent, floor: [rows, 1].
    """
    ramp = (position / (strict_tokens + 1)) ** exponent
    return torch.where(position > strict_tokens, 1, ramp).masked_fill(position <= floor, 0)
