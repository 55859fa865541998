"""The bytes that each token stands for."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

DUMMY_PREFIX = "\x02"  # put before a text, to absorb the space that some tokenizers prepend
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NEVER_IN_UTF8 = b"\xff"


def token_bytes_reader(tokenizer: Any) -> Callable[[int], bytes]:
    """Returns a function from a `tokenizers.Tokenizer` id to its bytes. A special token has none."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    # A token is decoded after another, since alone it may lose its leading space.
    ids = range(tokenizer.get_vocab_size())
    anchor = next(([each] for each in ids if tokenizer.decode([each]).isalnum()), [])
    skip = len(tokenizer.decode(anchor))

    def spell(token: int) -> bytes:
        text = tokenizer.decode([*anchor, token])[skip:]
        if "\ufffd" in text:  # part of a character: only the token's name gives its bytes
            name = tokenizer.id_to_token(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(each in byte_of for each in name):
                return bytes(byte_of[each] for each in name)
        return text.encode()

    return spell


class PieceIndex:
    """Finds tokens by their bytes."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces, self.longest = pieces, max(map(len, pieces))
        self._sorted = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._joined = _NEVER_IN_UTF8.join(pieces)
        self._ends = list(accumulate(len(each) + 1 for each in pieces))

    def starting_with(self, start: bytes) -> list[int]:
        first, end = (
            bisect_left(self._sorted, bound, key=self.pieces.__getitem__)
            for bound in (start, start + _NEVER_IN_UTF8 * self.longest)
        )
        return self._sorted[first:end]

    def containing(self, text: bytes) -> Iterator[int]:
        at = 0
        while (at := self._joined.find(text, at)) >= 0:
            token = bisect_left(self._ends, at + 1)
            yield token
            at = self._ends[token]
