"""Counter-based randomness: a number is a function of (seed, round, slot, purpose).

No generator state is shared, so a request draws the same numbers alone, in any batch, and after a
preemption.
"""

import hashlib
import secrets

import numpy as np
from numpy.typing import NDArray

from draftgate.base.options import MAX_DRAFT_TOKENS

PURPOSES = 4  # the draft's own draw, then the three of `verdict.Chance`
_PER_ROUND = (MAX_DRAFT_TOKENS + 1) * PURPOSES


def stream_key(seed: int | None, salt: str = "", index: int = 0) -> int:
    """Hashed, so that neighbouring seeds do not give overlapping streams.

    With a secret salt, a client cannot work out which seed would make a lossy rule always accept.
    `index` is the answer's, among those of one request.
    """
    if seed is None:
        return secrets.randbits(64)
    text = seed.to_bytes(8) + salt.encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8, person=index.to_bytes(2)).digest())


def uniforms(keys: list[int], rounds: list[int], slots: int) -> NDArray[np.float64]:
    """[rows, slots, PURPOSES] on [0, 1), from SplitMix64 at each number's own counter."""
    first = np.array(rounds, np.uint64)[:, None] * np.uint64(_PER_ROUND)
    counter = first + np.arange(1, slots * PURPOSES + 1, dtype=np.uint64)
    bits = np.array(keys, np.uint64)[:, None] + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(11)) * 2.0**-53).reshape(len(keys), slots, PURPOSES)
