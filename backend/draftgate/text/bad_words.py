"""Keeps banned phrases out of an answer, however the model would split them into tokens."""

import copy
from collections import defaultdict
from functools import lru_cache, reduce
from operator import or_
from typing import Self

from draftgate.text.bitmask import Bitmask, bitmask_of
from draftgate.text.pieces import PieceIndex
from draftgate.text.streaming import Vocabulary

_KEPT_MASKS = 256


class BadWords:
    def __init__(self, phrases: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._phrases, size = {each.encode() for each in phrases}, vocabulary.size
        self._index = index = vocabulary.index
        self._always = bitmask_of(
            (token for each in self._phrases for token in index.containing(each)), size
        )
        self._beginnings = _beginnings(self._phrases, index)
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
        endings = (ending for ending, said in self._beginnings.items() if text.endswith(said))
        return reduce(or_, map(self._starting_with, endings), self._always)

    def take(self, token: int) -> bool:
        """Advances past a committed token. Returns False if the token completed a banned phrase."""
        text = self._tail + self._index.pieces[token]
        self._tail = text[-self._longest :]
        return not any(each in text for each in self._phrases)


def _beginnings(phrases: set[bytes], index: PieceIndex) -> dict[bytes, tuple[bytes, ...]]:
    """Maps each suffix of a phrase that some token starts with to the prefixes that it completes."""
    beginnings = defaultdict[bytes, tuple[bytes, ...]](tuple)
    for phrase in phrases:
        for cut in range(max(1, len(phrase) - index.longest), len(phrase)):
            beginnings[phrase[cut:]] += (phrase[:cut],)
    return {ending: said for ending, said in beginnings.items() if index.starting_with(ending)}
