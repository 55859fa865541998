"""Finds stop words and markers in a stream of text."""

from bisect import bisect_left
from collections.abc import Iterable


class PhraseMatcher:
    """A set of phrases to look for. It has no state, so all of a request's answers share one."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._sorted = sorted(set(phrases))
        self.first_characters = frozenset(phrase[0] for phrase in self._sorted)

    def scan(self, text: str) -> tuple[str, str, bool]:
        """Returns (text before any phrase, suffix that may yet become one, whether one was found)."""
        if self.first_characters.isdisjoint(text):
            return text, "", False
        found = [(at + len(one), at) for one in self._sorted if (at := text.find(one)) >= 0]
        if found:
            rest = text[max(found)[0] :]
            return text[: min(found)[1]], rest[self._partial_start(rest) :], True
        cut = self._partial_start(text)
        return text[:cut], text[cut:], False

    def _partial_start(self, text: str) -> int:
        """The index of the text's longest suffix that is a proper prefix of some phrase."""
        phrases = self._sorted
        for at, character in enumerate(text):
            if character in self.first_characters:
                # Phrases that start alike are neighbours, and the NUL skips one that is equal.
                ending = text[at:]
                index = bisect_left(phrases, ending + "\0")
                if index < len(phrases) and phrases[index].startswith(ending):
                    return at
        return len(text)
