"""Adaptive k: the draft length that gives the most tokens a second at the present load.

Speculation trades spare compute for latency. A full batch has none to spare, so the best k falls as
load rises, down to 0. This needs no torch.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LONGEST_ADAPTIVE_K = 8

_PRIOR_AGREEMENT, _PRIOR_SLOTS = 0.75, 8
# Each round, old evidence fades by this much. At k = 0 none comes in, so the prior returns in the
# end, and drafting is tried again.
_FADE = 0.99
_RECENT, _TRUSTED = 5, 3  # timings kept of a kind of round, and needed before they count
_STALE_ROUNDS = 500
_TRIAL_EVERY = 64  # rounds
# Drafting costs the draft's prefill too, and starting it costs a catch-up. Neither is in a round,
# and timings are noisy, so a small gain on paper is a loss in practice.
_GAIN_TO_KEEP_DRAFTING, _GAIN_TO_START_DRAFTING = 1.10, 1.20


class Row(NamedTuple):
    verifier: str
    k: int | None  # None if it is ours to choose


class Work(NamedTuple):
    """A kind of round."""

    rows: int
    tokens: int  # that the target reads
    draft_steps: int


@dataclass(frozen=True)
class Costs:
    """Seconds for one pass, measured at start-up at a few sizes."""

    target: dict[int, float]  # by tokens
    draft: dict[int, float]  # by rows

    def of(self, work: Work) -> float:
        return _along(self.target, work.tokens) + work.draft_steps * _along(self.draft, work.rows)


def _along(curve: dict[int, float], size: int) -> float:
    """Past its last point a pass is bound by compute, and grows in proportion."""
    return float(np.interp(size, list(curve), list(curve.values()))) * max(1, size / max(curve))


class Pacer:
    def __init__(self, costs: Costs, longest: int, padded: bool) -> None:
        """`padded` says that every row of a round costs as much as its widest."""
        self._costs, self._padded = costs, padded
        self._longest = min(longest, LONGEST_ADAPTIVE_K)
        self._drafting = True
        self._evidence: dict[
            str, tuple[float, float]
        ] = {}  # by verifier: slots accepted, and tried
        self._round = 0
        self._timings: dict[Work, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._last_seen: dict[Work, int] = {}
        self._drift: deque[float] = deque(maxlen=_RECENT)  # recent rounds, over their prediction

    def choose(self, rows: Sequence[Row]) -> int:
        """One k for all the rows that have none of their own."""
        kinds = Counter(rows)
        rates = [
            sum(count * self._tokens(row, k) for row, count in kinds.items())
            / self._seconds(self._work(kinds, k))
            for k in range(self._longest + 1)
        ]
        best = int(np.argmax(rates))
        needed = _GAIN_TO_KEEP_DRAFTING if self._drafting else _GAIN_TO_START_DRAFTING
        self._drafting = rates[best] >= needed * rates[0]
        if not self._drafting:
            return 0
        # Now and then the best untried k gets a turn, in case the present one stands on a cliff
        # that the start-up costs do not show.
        if self._round % _TRIAL_EVERY >= _TRIAL_EVERY - _TRUSTED:
            untried = [k for k in range(1, len(rates)) if not self._known(self._work(kinds, k))]
            return max(untried, key=rates.__getitem__, default=best)
        return best

    def observe(self, rows: Sequence[Row], accepted: Sequence[int], seconds: float | None) -> None:
        """A round ran with these rows, each at its own k, and so many of each one's drafts stood.

        It has no `seconds` of its own if it read prompts too.
        """
        self._round += 1
        self._evidence = {name: (a * _FADE, b * _FADE) for name, (a, b) in self._evidence.items()}
        for row, count in zip(rows, accepted, strict=True):
            stood, tried = self._evidence.get(row.verifier, (0, 0))
            self._evidence[row.verifier] = stood + count, tried + min(count + 1, row.k or 0)

        if seconds is None:
            return
        work = self._work(Counter(rows), 0)
        self._timings[work].append(seconds)
        self._last_seen[work] = self._round
        self._drift.append(seconds / self._costs.of(work))
        for stale in [
            each for each, seen in self._last_seen.items() if self._round - seen > _STALE_ROUNDS
        ]:
            del self._timings[stale], self._last_seen[stale]

    def _tokens(self, row: Row, k: int) -> float:
        stood, tried = self._evidence.get(row.verifier, (0, 0))
        agreement = (stood + _PRIOR_AGREEMENT * _PRIOR_SLOTS) / (tried + _PRIOR_SLOTS)
        return (1 - agreement ** ((k if row.k is None else row.k) + 1)) / (1 - agreement)

    def _work(self, kinds: Counter[Row], k: int) -> Work:
        lengths = [(k if row.k is None else row.k, count) for row, count in kinds.items()]
        rows, steps = kinds.total(), max(length for length, _ in lengths)
        drafts = rows * steps if self._padded else sum(length * count for length, count in lengths)
        return Work(rows, rows + drafts, steps)

    def _known(self, work: Work) -> bool:
        return len(self._timings.get(work, ())) >= _TRUSTED

    def _seconds(self, work: Work) -> float:
        # The least of a few, since noise only adds: a busy host, or a graph being captured.
        if self._known(work):
            return min(self._timings[work])
        return self._costs.of(work) * min(self._drift, default=1)
