"""What a round will cost: passes timed at start-up, corrected by the rounds since."""

from collections import OrderedDict, deque

from draftgate.runners.timing import Curve

_RECENT, _TRUSTED = 5, 3  # timings kept of a size of round, and needed before they count
_STALE_ROUNDS = 100

Size = tuple[int, int]  # rows, and the tokens that the target reads


class Costs:
    def __init__(self, verify: Curve) -> None:
        self.verify = verify  # by tokens
        self._round = 0
        # Each size's last round, and its recent times over their predictions. The oldest is first.
        self._seen: OrderedDict[Size, tuple[int, deque[float]]] = OrderedDict()
        self._drift: deque[float] = deque(maxlen=_RECENT)

    def seconds(self, size: Size, drafting: float) -> float:
        # The least of a few, since noise only adds: a busy host, or a graph being captured.
        ratio = min(self._seen[size][1] if self.knows(size) else self._drift, default=1)
        if size[0] == size[1] and not self.knows(size):
            # Slow rounds may be drafting's own fault, so the target alone gets to prove itself.
            ratio = min(ratio, 1)
        return (self.verify(size[1]) + drafting) * ratio

    def knows(self, size: Size) -> bool:
        return size in self._seen and len(self._seen[size][1]) >= _TRUSTED

    def observe(self, size: Size, drafting: float, seconds: float) -> None:
        self._round += 1
        _, ratios = self._seen.pop(size, (0, deque(maxlen=_RECENT)))
        ratios.append(seconds / (self.verify(size[1]) + drafting))
        self._drift.append(ratios[-1])
        self._seen[size] = self._round, ratios
        while self._round - next(iter(self._seen.values()))[0] > _STALE_ROUNDS:
            self._seen.popitem(last=False)
