"""Draws a token by a race: each id waits an exponential time over its weight, and the first wins.

Inverting the distribution function would be cheaper. But there the rounding of all the weights before
a token moves its interval, and another batch shape would give a seed another token about once in 250
draws. A race changes only if the two leaders are closer than that rounding.
"""

import torch
from torch import Tensor

MIXERS = 0x21F0AAAD, 0x735A2D97  # odd multipliers with a low bias, from Wellons' hash prospector
LOW_BITS = 0x7FFFFFFF
NEARLY_ONE = 1 - 2.0**-24


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """weights: [..., vocab], unnormalised; uniforms: [...] in float64, whose bits key the race."""
    return (weights / waits(uniforms, weights.shape[-1])).argmax(-1)


def waits(uniforms: Tensor, size: int) -> Tensor:
    """uniforms: [...]. Returns [..., size] standard exponentials: a hash of that number and each id."""
    key = (uniforms[..., None] * 2.0**53).long()
    ids = torch.arange(size, dtype=torch.int32, device=uniforms.device)
    bits = _mixed(_mixed(ids ^ (key & LOW_BITS).int()) ^ (key >> 22).int()) & LOW_BITS
    return -torch.log1p(-((bits + 0.5) * 2.0**-31).clamp(max=NEARLY_ONE))


def _mixed(bits: Tensor) -> Tensor:
    """bits: [...] int32, taken as unsigned: the masks undo the shifts' sign."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * MIXERS[0]
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * MIXERS[1]
    return bits ^ ((bits >> 15) & 0x1FFFF)
