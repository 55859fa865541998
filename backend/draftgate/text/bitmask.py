"""Sets of tokens, with a bit for each. Token t is bit t % 32 of word t // 32, as in llguidance."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

WORD_BITS = 32
Bitmask = NDArray[np.uint32]


def words_for(vocab_size: int) -> int:
    return -(-vocab_size // WORD_BITS)


def bitmask_of(tokens: Iterable[int], vocab_size: int) -> Bitmask:
    mask, ids = np.zeros(words_for(vocab_size), np.uint32), np.fromiter(tokens, np.uint32)
    np.bitwise_or.at(mask, ids // WORD_BITS, np.uint32(1) << ids % WORD_BITS)
    return mask


def every_token(vocab_size: int) -> Bitmask:
    mask = ~np.zeros(words_for(vocab_size), np.uint32)
    mask[-1] >>= -vocab_size % WORD_BITS
    return mask


def is_single(mask: Bitmask) -> bool:
    words = mask[mask != 0]
    return len(words) == 1 and int(words[0]).bit_count() == 1
