"""Finds stop words and markers in a stream of text."""

from bisect import bisect_left
from collections.abc import Iterable


class PhraseMatcher:
    """A set of phrases to look for. It never changes, so all the answers of a request share one."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._sorted = sorted(set(phrases))
        self.first_characters = frozenset(phrase[0] for phrase in self._sorted)

    def scan(self, text: str) -> tuple[str, str, bool]:
        """Returns the text that precedes any phrase, the ending that could still grow into one,
        and whether one was completed."""
        if self.first_characters.isdisjoint(text):
            return text, "", False
        found = [(at + len(one), at) for one in self._sorted if (at := text.find(one)) >= 0]
        if found:
            rest = text[max(found)[0] :]
            return text[: min(found)[1]], rest[self._partial_start(rest) :], True
        cut = self._partial_start(text)
        return text[:cut], text[cut:], False

    def _partial_start(self, text: str) -> int:
        """Where the longest ending of the text begins that is the start of a longer phrase."""
        phrases = self._sorted
        for at, character in enumerate(text):
            if character in self.first_characters:
                # Phrases that start alike are neighbours, and the NUL skips one that is equal.
                ending = text[at:]
                index = bisect_left(phrases, ending + "\0")
                if index < len(phrases) and phrases[index].startswith(ending):
                    return at
        return len(text)
