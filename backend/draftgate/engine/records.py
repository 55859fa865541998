"""How each drafter has been doing: for one request, and for requests like it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

_PRIOR = 2.0  # how many foretold rejections the wider record counts for, in a narrower one
# In each round, old evidence fades by this much. An unused drafter gets none that is new, so its
# prior returns in the end, and it is tried again.
_OWN_FADE, _POOLED_FADE = 0.97, 0.995
_MOST_POOLS = 256


@dataclass
class _Record:
    rejected: float = 0
    foretold: float = 0  # the sum of the drafter's own risks, over the slots that were tried
    round: int = 0

    def faded(self, now: int, fade: float) -> "_Record":
        left = fade ** (now - self.round)
        self.rejected, self.foretold, self.round = self.rejected * left, self.foretold * left, now
        return self

    def doubt(self, prior: float) -> float:
        return (self.rejected + _PRIOR * prior) / (self.foretold + _PRIOR)


class Records:
    def __init__(self) -> None:
        self.round = 0
        self._own: WeakKeyDictionary[Hashable, dict[str, _Record]] = WeakKeyDictionary()
        self._pools: OrderedDict[Hashable, _Record] = OrderedDict()

    def doubt(self, drafter: str, owner: Hashable, kind: Hashable) -> float:
        """What to multiply its risks by. `kind` is equal for requests that are verified alike."""
        own, pooled = self._both(drafter, owner, kind)
        return own.doubt(pooled.doubt(1))

    def note(
        self, drafter: str, owner: Hashable, kind: Hashable, risks: list[float], accepted: int
    ) -> None:
        """`risks` are those of the slots that were drafted."""
        for record in self._both(drafter, owner, kind):
            record.rejected += accepted < len(risks)
            record.foretold += sum(risks[: accepted + 1])

    def _both(self, drafter: str, owner: Hashable, kind: Hashable) -> tuple[_Record, _Record]:
        own = self._own.setdefault(owner, {}).setdefault(drafter, _Record())
        pooled = self._pools.setdefault((drafter, kind), _Record())
        self._pools.move_to_end((drafter, kind))
        if len(self._pools) > _MOST_POOLS:  # clients choose the parameters, and so the kinds
            self._pools.popitem(last=False)
        return own.faded(self.round, _OWN_FADE), pooled.faded(self.round, _POOLED_FADE)
