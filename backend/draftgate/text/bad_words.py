"""Keeps phrases out of an answer, however the model would cut them into tokens."""

from draftgate.text.bitmask import Bitmask, bitmask_of
from draftgate.text.streaming import Vocabulary


class BadWords:
    def __init__(self, phrases: tuple[str, ...], vocabulary: Vocabulary) -> None:
        self._phrases, self._size = [each.encode() for each in phrases], vocabulary.size
        self._index = vocabulary.index
        self._always = bitmask_of(
            (token for each in self._phrases for token in self._index.containing(each)), self._size
        )
        self._longest = max(map(len, self._phrases))
        self._tail = b""

    def banned(self, drafts: list[int]) -> Bitmask:
        """The tokens that would complete a phrase after these drafts."""
        text = self._tail + b"".join(self._index.pieces[each] for each in drafts)
        completing = (
            token
            for phrase in self._phrases
            for said in range(max(1, len(phrase) - self._index.longest), len(phrase))
            if text.endswith(phrase[:said])
            for token in self._index.starting_with(phrase[said:])
        )
        return self._always | bitmask_of(completing, self._size)

    def take(self, token: int) -> bool:
        """Returns whether the answer is still clean."""
        text = self._tail + self._index.pieces[token]
        self._tail = text[-self._longest :]
        return not any(each in text for each in self._phrases)
