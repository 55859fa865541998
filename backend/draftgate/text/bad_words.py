"""Keeps phrases out of an answer, however the model would cut them into tokens."""

import copy
from functools import lru_cache, reduce
from operator import or_
from typing import Self

from draftgate.text.bitmask import Bitmask, bitmask_of
from draftgate.text.streaming import Vocabulary

_KEPT_MASKS = 256


class BadWords:
    def __init__(self, phrases: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._phrases, size = {each.encode() for each in phrases}, vocabulary.size
        self._index = index = vocabulary.index
        self._always = bitmask_of(
            (token for each in self._phrases for token in index.containing(each)), size
        )
        self._starting_with = lru_cache(_KEPT_MASKS)(
            lambda start: bitmask_of(index.starting_with(start), size)
        )
        self._longest = max(map(len, self._phrases))
        self._tail = b""

    def copy(self) -> Self:
        return copy.copy(self)

    def banned(self, drafts: list[int]) -> Bitmask:
        """The tokens that would complete a phrase after these drafts."""
        text = self._tail + b"".join(self._index.pieces[each] for each in drafts)
        remainders = {
            phrase[said:]
            for phrase in self._phrases
            for said in range(max(1, len(phrase) - self._index.longest), len(phrase))
            if text.endswith(phrase[:said])
        }
        return reduce(or_, map(self._starting_with, remainders), self._always)

    def take(self, token: int) -> bool:
        """Returns whether the answer is still clean."""
        text = self._tail + self._index.pieces[token]
        self._tail = text[-self._longest :]
        return not any(each in text for each in self._phrases)
