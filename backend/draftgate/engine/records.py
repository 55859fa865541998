"""How each drafter has been doing: for one request, and for requests like it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from draftgate.engine.request import Request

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
        if now != self.round:
            left, self.round = fade ** (now - self.round), now
            self.rejected, self.foretold = self.rejected * left, self.foretold * left
        return self

    def doubt(self, prior: float) -> float:
        return (self.rejected + _PRIOR * prior) / (self.foretold + _PRIOR)


@dataclass
class Estimate:
    """One drafter's record for one request, and for the requests that are verified like it."""

    own: _Record
    pooled: _Record

    def doubt(self, now: int) -> float:
        """What to multiply the drafter's risks by."""
        prior = self.pooled.faded(now, _POOLED_FADE).doubt(1)
        return self.own.faded(now, _OWN_FADE).doubt(prior)

    def note(self, now: int, risks: list[float], drafted: int, accepted: int) -> None:
        rejected, foretold = accepted < drafted, sum(risks[: min(drafted, accepted + 1)])
        for record in self.own.faded(now, _OWN_FADE), self.pooled.faded(now, _POOLED_FADE):
            record.rejected += rejected
            record.foretold += foretold


class Records:
    def __init__(self) -> None:
        self.round = 0
        self._own: WeakKeyDictionary[Hashable, dict[str, Estimate]] = WeakKeyDictionary()
        self._pools: OrderedDict[Hashable, _Record] = OrderedDict()

    def of(self, drafter: str, owner: Hashable, request: Request) -> Estimate:
        estimates = self._own.get(owner) or self._own.setdefault(owner, {})
        if drafter not in estimates:
            kind = drafter, request.rule, round(request.temperature, 1), request.constrained
            estimates[drafter] = Estimate(_Record(), self._pools.setdefault(kind, _Record()))
            self._pools.move_to_end(kind)
            if len(self._pools) > _MOST_POOLS:  # clients choose the parameters, and so the kinds
                self._pools.popitem(last=False)
        return estimates[drafter]
