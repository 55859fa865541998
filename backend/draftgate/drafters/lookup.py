"""Look-up: finds the longest ending of a sequence that occurred before, and copies what followed.

It reads only the sequence's own tokens. A store that requests shared would leak one's text to another.
"""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from draftgate.drafters.guessing import GuessingDrafter
from draftgate.drafters.protocol import DrafterResources, SequenceView

_TRUST_PER_TOKEN = 0.4  # the odds that a copy goes on, for each token that has matched


class Lookup(GuessingDrafter):
    name = "lookup"

    def __init__(self, resources: DrafterResources) -> None:
        # An index holds no pages, so it outlives a preemption and goes with its sequence.
        self._indexes: WeakKeyDictionary[SequenceView, SuffixAutomaton] = WeakKeyDictionary()

    def guess(self, sequence: SequenceView, most: int) -> list[tuple[int, float]]:
        if sequence not in self._indexes:
            self._indexes[sequence] = SuffixAutomaton()
        index = self._indexes[sequence]
        for token in sequence.tokens[index.length :]:
            index.append(token)
        matched, end = index.longest_repeat()
        # A copy that runs into the present is a loop, and goes round again.
        copied = islice(cycle(sequence.tokens[end : end + most]), most if matched else 0)
        return [(token, 1 / (1 + _TRUST_PER_TOKEN * n)) for n, token in enumerate(copied, matched)]


class SuffixAutomaton:
    """Recognises every substring of a growing text, at a constant amortised cost for each token.

    A state stands for the substrings that end at the same places. Its link leads to the state of
    their longest suffix that ends at more places (Blumer et al., 1985).
    """

    def __init__(self) -> None:
        self._moves: list[dict[int, int]] = [{}]
        self._link, self._longest, self._first_end = [-1], [0], [0]
        self._whole = 0  # the state of the whole text

    @property
    def length(self) -> int:
        return self._longest[self._whole]

    def longest_repeat(self) -> tuple[int, int]:
        """The length of the longest suffix that also ends earlier, and where it first ended."""
        state = self._link[self._whole]
        return self._longest[state], self._first_end[state]

    def append(self, token: int) -> None:
        moves, link, longest = self._moves, self._link, self._longest
        state, length = self._whole, self.length + 1
        whole = self._whole = self._add({}, 0, length, length)
        while state >= 0 and token not in moves[state]:
            moves[state][token], state = whole, link[state]
        if state < 0:
            return
        known = link[whole] = moves[state][token]
        if longest[known] > longest[state] + 1:
            # Only its shorter substrings end here too, so they get a state of their own.
            split = self._add(
                dict(moves[known]), link[known], longest[state] + 1, self._first_end[known]
            )
            link[whole] = link[known] = split
            while state >= 0 and moves[state].get(token) == known:
                moves[state][token], state = split, link[state]

    def _add(self, moves: dict[int, int], link: int, longest: int, first_end: int) -> int:
        self._moves.append(moves)
        self._link.append(link)
        self._longest.append(longest)
        self._first_end.append(first_end)
        return len(self._moves) - 1
