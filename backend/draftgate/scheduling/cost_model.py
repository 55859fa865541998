"""What a round will cost: passes timed at start-up, corrected by the rounds since."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Self

from draftgate.drafters.protocol import Drafter
from draftgate.runners.timing import CostCurve

_RECENT, _TRUSTED = 5, 3  # timings kept of a kind of round, and needed before they count
_STALE_ROUNDS = 64  # soon enough that a slow spell of the machine is not held against drafting

VerifySize = tuple[int, int]  # rows, and the tokens that the target reads


class RoundLoad:
    """The slots of one round, counted as the hardware will run them."""

    def __init__(self, rows: int, padded: bool) -> None:
        self._rows, self._padded = rows, padded
        self._steps: dict[tuple[Drafter, int], int] = {}  # the rows in each drafter's steps
        self._slots = self._widest = 0
        self.drafting = 0.0  # seconds

    @classmethod
    def of(cls, rows: int, padded: bool, blocks: Iterable[tuple[Drafter | None, int]]) -> Self:
        """`blocks` are some of the rows' drafters, each with its k."""
        load = cls(rows, padded)
        for (drafter, k), count in Counter(blocks).items():
            for slot in range(k):
                assert drafter is not None
                load.add(drafter, slot, count)
        return load

    def add(self, drafter: Drafter, slot: int, rows: int = 1) -> None:
        before = self._steps.get((drafter, slot), 0)
        after = self._steps[drafter, slot] = self._rows if self._padded else before + rows
        if after > before:
            self.drafting += drafter.slot_seconds(after) - (before and drafter.slot_seconds(before))
        self._slots, self._widest = self._slots + rows, max(self._widest, slot + 1)

    @property
    def size(self) -> VerifySize:
        return self._rows, self._rows + (self._rows * self._widest if self._padded else self._slots)


class CostModel:
    def __init__(self, verify: CostCurve) -> None:
        self.verify = verify  # by tokens
        self._round = 0
        # Each kind's last round, and its recent times over their predictions. The oldest is first.
        self._seen: OrderedDict[Hashable, tuple[int, deque[float]]] = OrderedDict()

    def seconds(self, size: VerifySize, drafting: float) -> float:
        kind = next(filter(self.knows, _kinds(size)), None)
        # The least of a few, since noise only adds: a busy host, for one.
        return (self.verify(size[1]) + drafting) * (min(self._seen[kind][1]) if kind else 1)

    def knows(self, kind: Hashable) -> bool:
        return kind in self._seen and len(self._seen[kind][1]) >= _TRUSTED

    def observe(self, size: VerifySize, drafting: float, seconds: float) -> None:
        self._round += 1
        for kind in _kinds(size)[:2]:
            _, ratios = self._seen.pop(kind, (0, deque(maxlen=_RECENT)))
            ratios.append(seconds / (self.verify(size[1]) + drafting))
            self._seen[kind] = self._round, ratios
        while self._round - next(iter(self._seen.values()))[0] > _STALE_ROUNDS:
            self._seen.popitem(last=False)


def _kinds(size: VerifySize) -> tuple[Hashable, ...]:
    """What a round is judged by, the nearest first. Slow drafting says nothing of the target alone."""
    rows, tokens = size
    return (size, "alone") if tokens == rows else (size, "drafting", "alone")
