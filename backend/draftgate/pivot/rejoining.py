"""Detects that a rollout has returned to the words of the answer that it branched from."""

from collections import defaultdict
from collections.abc import Callable

from draftgate.evaluation.tasks.number import numbers_in


class RejoinDetector:
    """After rejoining, a rollout is assumed to end as the reference does. That is likely, not sure."""

    def __init__(
        self,
        reference: list[int],
        start: list[int],
        length: int,
        decode: Callable[[list[int]], str],
    ) -> None:
        """The rollout continues `start`, whose last token is the first to differ from `reference`.

        The two rejoin where a line of each ends in the same `length` tokens. Before a line's end, a
        changed sign or figure may not have affected the line's result yet.
        """
        self._reference, self._start, self._length, self._decode = reference, start, length, decode
        self._branch, self._seen = len(start) - 1, 0
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for end in range(self._branch + length, len(reference) + 1) if length else ():
            if "\n" in decode(reference[end - 1 : end]):
                self._ends[tuple(reference[end - length : end])].append(end)
        self.ending: list[int] | None = None  # the rollout up to the join, then the reference

    def has_joined(self, rollout: list[int]) -> bool:
        """Call this with the whole rollout so far, as often or as seldom as is convenient."""
        while self._ends and self.ending is None and self._seen < len(rollout):
            self._seen += 1
            so_far = rollout[: self._seen]
            for end in self._ends.get(tuple(so_far[-self._length :]), ()):
                if self._numbers(self._start + so_far) == self._numbers(self._reference[:end]):
                    self.ending = so_far + self._reference[end:]
                    break
        return self.ending is not None

    def _numbers(self, answer: list[int]) -> set[object]:
        """The numbers in the answer since the branch, including one that the branch falls inside."""
        before = len(self._decode(answer[: self._branch]).rstrip("0123456789.,"))
        return set(numbers_in(self._decode(answer)[before:]))
