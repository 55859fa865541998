"""Chooses each request's drafter and k for the next round.

Speculation trades spare compute for latency, and a full batch has none to spare. So the drafts that
are likeliest to be accepted get the batch's verify rows, for as long as one more row adds to the
tokens a second.
"""

from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from draftgate.drafters.protocol import Drafter
from draftgate.engine.costs import Costs, Load, Size
from draftgate.engine.records import Records
from draftgate.engine.request import AUTO, Request
from draftgate.engine.scheduler import Sequence

_LEAST_CHANCE = 0.05  # no slot that is less likely to be accepted is considered
_GAIN_TO_DRAFT = 1.04  # timings are noisy, so a smaller gain on paper may be a loss
# A drafter's prefill must pay for itself within the answer. That is expected to go on for so many
# tokens, or for as many as it has already.
_HORIZON = 96
_SLACK = 3  # slots past its share, for a drafter that stops by itself once it is unsure
_GRAPH_WIDTHS = (1, 2, 3, 4, 6, 8)  # k + 1 is then a width that has a CUDA graph
_REST_ROUNDS = 8  # for which a batch that gained nothing is not weighed again, unless it shrinks
_TRIAL_EVERY, _TRIAL_ROUNDS = 64, 3


@dataclass(eq=False)
class _Bid:
    """What one drafter offers one sequence."""

    sequence: Sequence
    drafter: Drafter
    doubt: float
    chances: list[float]  # that each slot is accepted, and all before it
    worths: list[float]  # the seconds that each slot is expected to save
    setup: float  # this round's share of the drafter's prefill, in seconds

    @property
    def gain(self) -> float:
        return max(accumulate(self.worths), default=0) - self.setup


class _Budget(NamedTuple):
    """The round that results if so many of the ranked slots are drafted."""

    slots: int
    size: Size
    tokens: float  # expected
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class _Share(NamedTuple):
    """One sequence's part of a budget."""

    drafter: Drafter
    slots: int
    doubt: float
    stakes: tuple[float, float]  # for a slot within the share, and for one beyond it


class Pacer:
    def __init__(self, drafters: dict[str, Drafter]) -> None:
        self._drafters = drafters
        self._records = Records()
        self._risks: dict[Sequence, list[float]] = {}  # as given for the coming round
        self._costs: Costs | None = None
        self._padded = False
        # From the last round: what a token is worth, and what a verify row costs.
        self._token_seconds = self._row_seconds = 0.0
        self._priced_rows = 0
        self._ahead: dict[Sequence, _Share | None] = {}  # weighed during the last round
        self._rest = 0, 0  # until which round, for a batch of at least so many rows

    def adapt(self, costs: Costs, padded: bool) -> None:
        """`padded` says that every row of a round costs as much as its widest."""
        self._costs, self._padded = costs, padded

    def assign(self, batch: dict[Sequence, Request], stalled: Container[Sequence] = ()) -> None:
        """Sets each sequence's drafter and k. The stalled take no share of the budget."""
        self._risks = {}
        for sequence, request in batch.items():
            sequence.optional = request.adaptive
            self._give(sequence, *self._fixed(sequence, request))
        batch = {each: request for each, request in batch.items() if each not in stalled}
        shares = self._ahead if batch.keys() <= self._ahead.keys() else self._weigh(batch)
        self._ahead = {}
        for sequence in batch:
            if share := shares[sequence]:
                self._apply(sequence, share)

    def look_ahead(self, batch: dict[Sequence, Request]) -> None:
        """Weigh the next round while a GPU runs this one, and so without this one's outcome."""
        self._ahead = self._weigh(batch)

    def observe(
        self, batch: dict[Sequence, Request], accepted: list[int], seconds: float | None
    ) -> None:
        """So many of each sequence's drafts stood. A round that read prompts has no `seconds`."""
        if self._costs is None:
            return
        self._records.round += 1
        for (sequence, request), count in zip(batch.items(), accepted, strict=True):
            if sequence.drafter:
                risks = self._risks[sequence][: sequence.k]
                self._records.note(sequence.drafter.name, sequence, _kind(request), risks, count)
        if seconds is not None:
            load = self._load(len(batch), list(batch))
            self._costs.observe(load.size, load.drafting, seconds)

    def _candidates(self, request: Request) -> list[Drafter]:
        return [each for name, each in self._drafters.items() if request.drafter in (AUTO, name)]

    def _fixed(self, sequence: Sequence, request: Request) -> tuple[Drafter | None, int]:
        """For a request with its own k. Only its tokens decide, so that a seed repeats."""
        most = min(request.k, sequence.max_length - len(sequence.tokens))
        if request.adaptive or not most:
            return None, 0
        offers = {each: each.risks(sequence, most) for each in self._candidates(request)}
        drafter = max(offers, key=lambda each: sum(_chances(offers[each], doubt=1)))
        return drafter, len(offers[drafter])

    def _give(self, sequence: Sequence, drafter: Drafter | None, k: int) -> None:
        sequence.drafter, sequence.k, sequence.stakes = drafter if k else None, k, []
        if sequence.drafter and self._costs:
            self._risks[sequence] = sequence.drafter.risks(sequence, k)

    def _apply(self, sequence: Sequence, share: _Share) -> None:
        stops = share.drafter.stops_early and not self._padded
        k = len(
            share.drafter.risks(sequence, min(share.slots + _SLACK * stops, self._room(sequence)))
        )
        self._give(sequence, share.drafter, k)
        if stops:
            sequence.doubt = share.doubt
            sequence.stakes = [share.stakes[slot >= share.slots] for slot in range(k)]

    def _weigh(self, batch: dict[Sequence, Request]) -> dict[Sequence, _Share | None]:
        shares: dict[Sequence, _Share | None] = dict.fromkeys(batch)
        resting = self._records.round < self._rest[0] and len(batch) >= self._rest[1]
        if self._costs and not resting and any(request.adaptive for request in batch.values()):
            shares |= self._share_out(batch, self._costs)
        return shares

    def _share_out(self, batch: dict[Sequence, Request], costs: Costs) -> dict[Sequence, _Share]:
        rows = len(batch)
        if rows != self._priced_rows:
            self._priced_rows, self._token_seconds = rows, costs.verify(rows) / rows
            self._row_seconds = max(0, costs.verify(rows + 1) - costs.verify(rows))
        bids = [self._best_bid(*each, rows) for each in batch.items() if each[1].adaptive]
        slots = [(bid, slot) for bid in bids if bid for slot in range(len(bid.chances))]
        # Padded, every row is as wide as the widest, so the only choice is that width.
        ranked = sorted(
            slots, key=lambda each: each[1] if self._padded else -each[0].worths[each[1]]
        )
        budget = self._choose(self._budgets(batch, ranked, costs), costs)
        if ranked and not budget.slots and self._padded:  # weighing costs much of a GPU's round
            self._rest = self._records.round + _REST_ROUNDS, rows
        # Often the budget ends at a bend, where its last row was cheap and the next is dear.
        tokens, self._token_seconds = budget.size[1], 1 / budget.rate
        self._row_seconds = max(0, costs.verify(tokens) - costs.verify(tokens - 1))
        beyond = max(0, (costs.verify(tokens + 2) - costs.verify(tokens)) / 2 - self._row_seconds)

        def share(bid: _Bid, slots: int) -> _Share:
            within = self._slot_seconds(bid.drafter, rows) * budget.rate
            return _Share(bid.drafter, slots, bid.doubt, (within, within + beyond * budget.rate))

        counts = Counter(bid for bid, _ in ranked[: budget.slots])
        return {bid.sequence: share(bid, slots) for bid, slots in counts.items()}

    def _best_bid(self, sequence: Sequence, request: Request, rows: int) -> _Bid | None:
        length = len(sequence.tokens)
        left = min(max(_HORIZON, length - len(request.prompt)), sequence.max_length - length)

        def bid(drafter: Drafter) -> _Bid:
            doubt = self._records.doubt(drafter.name, sequence, _kind(request))
            chances = _chances(drafter.risks(sequence, self._room(sequence)), doubt)
            chances = [each for each in chances if self._padded or each >= _LEAST_CHANCE]
            price = self._slot_seconds(drafter, rows)
            worths = [each * self._token_seconds - price for each in chances]
            setup = min(1, (1 + sum(chances[:2])) / left) * drafter.prefill_seconds(sequence)
            return _Bid(sequence, drafter, doubt, chances, worths, setup)

        # One that cannot repay its prefill would burden every budget that it was part of.
        bids = map(bid, self._candidates(request))
        sound = (each for each in bids if each.chances and (not each.setup or each.gain > 0))
        return max(sound, key=lambda each: each.gain, default=None)

    def _budgets(
        self, batch: dict[Sequence, Request], ranked: list[tuple[_Bid, int]], costs: Costs
    ) -> list[_Budget]:
        fixed = [each for each in batch if each.drafter and not batch[each].adaptive]
        load, tokens, setup = self._load(len(batch), fixed), float(len(batch)), 0.0
        for sequence in fixed:
            assert sequence.drafter is not None
            doubt = self._records.doubt(sequence.drafter.name, sequence, _kind(batch[sequence]))
            tokens += sum(_chances(self._risks[sequence], doubt))
        budgets = [_Budget(0, load.size, tokens, costs.seconds(load.size, load.drafting))]
        for count, (bid, slot) in enumerate(ranked, 1):
            load.add(bid.drafter, slot)
            tokens, setup = tokens + bid.chances[slot], setup + (0 if slot else bid.setup)
            whole = count == len(ranked) or (ranked[count][1] > slot and slot + 1 in _GRAPH_WIDTHS)
            if self._padded and not whole:
                continue
            seconds = costs.seconds(load.size, load.drafting) + setup
            budgets.append(_Budget(count, load.size, tokens, seconds))
        return budgets

    def _choose(self, budgets: list[_Budget], costs: Costs) -> _Budget:
        best = max(budgets, key=lambda each: each.rate)
        if best.rate < _GAIN_TO_DRAFT * budgets[0].rate:
            return budgets[0]
        # Now and then the best untried size gets a turn, in case the present one stands on a cliff
        # that the start-up costs do not show.
        if self._records.round % _TRIAL_EVERY >= _TRIAL_EVERY - _TRIAL_ROUNDS:
            untried = [each for each in budgets[1:] if not costs.knows(each.size)]
            return max(untried, key=lambda each: each.rate, default=best)
        return best

    def _load(self, rows: int, sequences: list[Sequence]) -> Load:
        load = Load(rows, self._padded)
        for sequence in sequences:
            for slot in range(sequence.k):
                assert sequence.drafter is not None
                load.add(sequence.drafter, slot)
        return load

    def _room(self, sequence: Sequence) -> int:
        """The answer's last token needs no draft: it comes as the bonus."""
        room = min(sequence.largest_k, sequence.max_length - len(sequence.tokens) - 1)
        return min(room, _GRAPH_WIDTHS[-1]) if self._padded else room

    def _slot_seconds(self, drafter: Drafter, rows: int) -> float:
        return self._row_seconds + drafter.slot_seconds(rows) / rows


def _chances(risks: list[float], doubt: float) -> list[float]:
    return list(accumulate((max(0, 1 - doubt * risk) for risk in risks), mul))


def _kind(request: Request) -> Hashable:
    """Equal for requests whose drafts are verified alike."""
    return request.rule, round(request.temperature, 1), request.constrained
