"""Notices that a rollout has gone back to the words of the answer that it branched from."""

from collections import defaultdict
from collections.abc import Callable

from draftgate.evaluation.tasks.number import numbers_in


class Rejoining:
    """From there on it is taken to end as that answer does, which is likely and not certain."""

    def __init__(
        self,
        reference: list[int],
        start: list[int],
        length: int,
        decode: Callable[[list[int]], str],
    ) -> None:
        """The rollout follows `start`, whose last token left `reference`.

        They join where a line of each ends in the same `length` tokens. Sooner, a changed sign or
        figure may not have shown in its result yet.
        """
        self._reference, self._start, self._length, self._decode = reference, start, length, decode
        self._branch, self._seen = len(start) - 1, 0
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for end in range(self._branch + length, len(reference) + 1) if length else ():
            if "\n" in decode(reference[end - 1 : end]):
                self._ends[tuple(reference[end - length : end])].append(end)
        self.ending: list[int] | None = None  # the rollout as far as that, and then the rest

    def has_joined(self, rollout: list[int]) -> bool:
        """`rollout` only grows. How it is cut into calls makes no difference."""
        while self._ends and self.ending is None and self._seen < len(rollout):
            self._seen += 1
            so_far = rollout[: self._seen]
            for end in self._ends.get(tuple(so_far[-self._length :]), ()):
                if self._numbers(self._start + so_far) == self._numbers(self._reference[:end]):
                    self.ending = so_far + self._reference[end:]
                    break
        return self.ending is not None

    def _numbers(self, answer: list[int]) -> set[object]:
        """Those since the branch, which may lie inside one."""
        before = len(self._decode(answer[: self._branch]).rstrip("0123456789.,"))
        return set(numbers_in(self._decode(answer)[before:]))
