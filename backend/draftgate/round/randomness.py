"""Counter-based randomness: a number is a function of (seed, round, slot, purpose).

No generator state is shared, so a request draws the same numbers alone, in any batch, and after a
preemption.
"""

import hashlib
import secrets

import torch
from torch import Tensor

from draftgate.base.options import MAX_DRAFT_TOKENS

PURPOSES = 4  # the draft's own draw, then the three of `verdict.Uniforms`
_PER_ROUND = (MAX_DRAFT_TOKENS + 1) * PURPOSES
_INCREMENT = 0x9E3779B97F4A7C15
_MIXERS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def stream_key(seed: int | None, salt: str = "", index: int = 0) -> int:
    """Hashed, so that neighbouring seeds do not give overlapping streams.

    With a secret salt, a client cannot work out which seed would make a lossy rule always accept.
    `index` is the answer's, among those of one request.
    """
    if seed is None:
        return secrets.randbits(64)
    text = seed.to_bytes(8) + salt.encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, person=index.to_bytes(2)).digest())


def uniforms(keys: Tensor, rounds: Tensor, slots: int) -> Tensor:
    """keys, rounds: [rows] int64. Returns [rows, slots, PURPOSES] in float64, on [0, 1).

    Each is SplitMix64's output at that number's own counter.
    """
    within_round = torch.arange(1, slots * PURPOSES + 1, device=keys.device)
    counters = torch.add(within_round, rounds[:, None], alpha=_PER_ROUND)
    bits = keys[:, None] + counters * as_int64(_INCREMENT)
    for shift, multiplier in _MIXERS:
        bits = (bits ^ _shifted(bits, shift)) * as_int64(multiplier)
    bits = _shifted(bits ^ _shifted(bits, 31), 11)
    return (bits.double() * 2.0**-53).view(len(keys), slots, PURPOSES)


def as_int64(unsigned: int) -> int:
    """The signed number with the same 64 bits."""
    return unsigned - (unsigned >> 63 << 64)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """bits: [...] int64, shifted right as if they were unsigned."""
    return (bits >> places) & ((1 << (64 - places)) - 1)
