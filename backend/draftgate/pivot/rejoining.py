"""Notices that a rollout has gone back to the words of the answer that it branched from."""


class Rejoining:
    """From there on it is taken to end as that answer does, which is likely and not certain."""

    def __init__(self, reference: list[int], branch: int, length: int) -> None:
        """The rollout left `reference` at the index `branch`. So many equal tokens join them."""
        self._reference, self._length, self._seen = reference, length, 0
        ends = range(len(reference), branch + length - 1, -1) if length else ()
        self._ends = {tuple(reference[end - length : end]): end for end in ends}
        self.ending: list[int] | None = None  # the rollout as far as that, and then the rest

    def has_joined(self, rollout: list[int]) -> bool:
        """`rollout` only grows. How it is cut into calls makes no difference."""
        while self._ends and self.ending is None and self._seen < len(rollout):
            self._seen += 1
            last = tuple(rollout[max(0, self._seen - self._length) : self._seen])
            if last in self._ends:
                self.ending = rollout[: self._seen] + self._reference[self._ends[last] :]
        return self.ending is not None
