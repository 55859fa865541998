"""How each drafter has been doing: for one request, and for requests like it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from draftgate.admission.request import Request

_PRIOR = 2.0  # how many foretold rejections the wider record counts for, in a narrower one
# In each round, old evidence fades by this much. An unused drafter gets none that is new, so its
# prior returns in the end, and it is tried again.
_OWN_FADE, _POOLED_FADE = 0.97, 0.995
_MOST_POOLS = 256


@dataclass
class _Tally:
    rejected: float = 0
    predicted: float = 0  # the sum of the drafter's own risks, over the slots that were tried
    round: int = 0

    def faded(self, now: int, fade: float) -> "_Tally":
        if now != self.round:
            left, self.round = fade ** (now - self.round), now
            self.rejected, self.predicted = self.rejected * left, self.predicted * left
        return self

    def calibration(self, prior: float) -> float:
        return (self.rejected + _PRIOR * prior) / (self.predicted + _PRIOR)


@dataclass
class AcceptanceEstimate:
    """One drafter's record for one request, and for the requests that are verified like it."""

    own: _Tally
    pooled: _Tally

    def calibration(self, now: int) -> float:
        """What to multiply the drafter's risks by."""
        prior = self.pooled.faded(now, _POOLED_FADE).calibration(1)
        return self.own.faded(now, _OWN_FADE).calibration(prior)

    def note(self, now: int, rejection_probs: list[float], drafted: int, accepted: int) -> None:
        rejected, predicted = accepted < drafted, sum(rejection_probs[: min(drafted, accepted + 1)])
        for record in self.own.faded(now, _OWN_FADE), self.pooled.faded(now, _POOLED_FADE):
            record.rejected += rejected
            record.predicted += predicted


class AcceptanceStats:
    def __init__(self) -> None:
        self.round = 0
        self._own: WeakKeyDictionary[Hashable, dict[str, AcceptanceEstimate]] = WeakKeyDictionary()
        self._pools: OrderedDict[Hashable, _Tally] = OrderedDict()

    def of(self, drafter: str, owner: Hashable, request: Request) -> AcceptanceEstimate:
        estimates = self._own.get(owner) or self._own.setdefault(owner, {})
        if drafter not in estimates:
            kind = drafter, request.rule, round(request.temperature, 1), request.constrained
            estimates[drafter] = AcceptanceEstimate(
                _Tally(), self._pools.setdefault(kind, _Tally())
            )
            self._pools.move_to_end(kind)
            if len(self._pools) > _MOST_POOLS:  # clients choose the parameters, and so the kinds
                self._pools.popitem(last=False)
        return estimates[drafter]
