"""Estimates how often each drafter's tokens are rejected, for one request and for requests like it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from draftgate.admission.request import Request

_PRIOR_WEIGHT = 2.0  # a prior counts as much as this many predicted rejections
# Each round multiplies old evidence by these. An unused drafter gets no new evidence, so in the end
# its prior returns and it is tried again.
_OWN_DECAY, _POOLED_DECAY = 0.97, 0.995
_MOST_POOLS = 256


@dataclass
class _Rejections:
    observed: float = 0
    predicted: float = (
        0  # the sum of the drafter's own probabilities, over the slots that were tried
    )
    round: int = 0

    def decayed(self, now: int, decay: float) -> "_Rejections":
        if now != self.round:
            left, self.round = decay ** (now - self.round), now
            self.observed, self.predicted = self.observed * left, self.predicted * left
        return self

    def rejection_scale(self, prior: float) -> float:
        return (self.observed + _PRIOR_WEIGHT * prior) / (self.predicted + _PRIOR_WEIGHT)


@dataclass
class AcceptanceEstimate:
    """One drafter's rejections for one request, and pooled over the requests that are verified alike."""

    own: _Rejections
    pooled: _Rejections

    def update(self, now: int, rejection_probs: list[float], drafted: int, accepted: int) -> None:
        predicted = sum(rejection_probs[: min(drafted, accepted + 1)])
        for each in self.own.decayed(now, _OWN_DECAY), self.pooled.decayed(now, _POOLED_DECAY):
            each.observed += accepted < drafted
            each.predicted += predicted


class AcceptanceStats:
    def __init__(self) -> None:
        self.round = 0
        self._own: WeakKeyDictionary[Hashable, dict[str, AcceptanceEstimate]] = WeakKeyDictionary()
        self._pools: OrderedDict[Hashable, _Rejections] = OrderedDict()

    def rejection_scale(self, drafter: str, sequence: Hashable, request: Request) -> float:
        """Observed rejections divided by predicted ones: the factor that corrects a prediction."""
        estimate = self.estimate(drafter, sequence, request)
        prior = estimate.pooled.decayed(self.round, _POOLED_DECAY).rejection_scale(1)
        return estimate.own.decayed(self.round, _OWN_DECAY).rejection_scale(prior)

    def estimate(self, drafter: str, sequence: Hashable, request: Request) -> AcceptanceEstimate:
        estimates = self._own.get(sequence) or self._own.setdefault(sequence, {})
        if drafter not in estimates:
            kind = drafter, request.rule, round(request.temperature, 1), request.constrained
            pooled = self._pools.setdefault(kind, _Rejections())
            estimates[drafter] = AcceptanceEstimate(_Rejections(), pooled)
            self._pools.move_to_end(kind)
            if len(self._pools) > _MOST_POOLS:  # clients choose the parameters, and so the kinds
                self._pools.popitem(last=False)
        return estimates[drafter]
