"""Chooses each request's drafter and k for the next round.

Speculation trades spare compute for latency, and a full batch has none to spare. So the drafts that
are likeliest to be accepted get the batch's verify rows, for as long as one more row adds to the
tokens a second.

In a CUDA graph every row costs as much as the widest. There the batch has one drafter and one k,
which are chosen again every few rounds.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from draftgate.admission.request import AUTO, Request
from draftgate.drafters.protocol import Drafter
from draftgate.round.results import Outcome
from draftgate.scheduling.acceptance import AcceptanceStats
from draftgate.scheduling.cost_model import CostModel, RoundLoad, VerifySize
from draftgate.scheduling.scheduler import Sequence

_LEAST_CHANCE = 0.05  # no slot that is less likely to be accepted is considered
_GAIN_TO_DRAFT = 1.04  # timings are noisy, so a smaller gain on paper may be a loss
# A drafter's prefill must pay for itself within the answer. That is expected to go on for so many
# tokens, or for as many as it has already.
_HORIZON = 96
_SLACK = 3  # slots past its share, for a drafter that stops by itself once it is unsure
_GRAPH_WIDTHS = (1, 2, 3, 4, 6, 8)  # k + 1 is then a width that has a CUDA graph
# Weighing costs the host time for each row. So a padded batch keeps its choice for as many rounds
# as it has rows, within these limits, unless its size changes by more than a quarter.
_MOST_ROUNDS_KEPT, _LEAST_ROUNDS_WITHOUT_DRAFTS = 16, 8
_TRIAL_EVERY, _TRIAL_ROUNDS = 64, 3


@dataclass(eq=False)
class _Bid:
    """What one drafter offers one sequence."""

    sequence: Sequence
    drafter: Drafter
    calibration: float
    chances: list[float]  # that each slot is accepted, and all before it
    seconds_saved: list[float]  # the seconds that each slot is expected to save
    setup: float  # this round's share of the drafter's prefill, in seconds

    @property
    def gain(self) -> float:
        return max(accumulate(self.seconds_saved), default=0) - self.setup


class _Budget(NamedTuple):
    """The round that results if so many of the ranked slots are drafted."""

    slots: int
    size: VerifySize
    tokens: float  # expected
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class _Share(NamedTuple):
    """One sequence's part of a budget."""

    drafter: Drafter
    slots: int
    calibration: float = 1
    min_acceptance: tuple[float, float] = 0, 0  # for a slot within the share, and for one beyond it


@dataclass(slots=True)
class LaunchedRow:
    """One row of a round that has been launched."""

    sequence: Sequence
    request: Request
    drafter: Drafter | None
    rejection_probs: list[float]


class Pacer:
    def __init__(self, drafters: dict[str, Drafter]) -> None:
        self._candidates = {name: [drafter] for name, drafter in drafters.items()}
        self._candidates[AUTO] = list(drafters.values())
        self._acceptance = AcceptanceStats()
        self._costs: CostModel | None = None
        self._padded = False
        # From the last round: what a token is worth, and what a verify row costs.
        self._token_seconds = self._row_seconds = 0.0
        self._priced_rows = 0
        self._shares: dict[Sequence, _Share | None] = {}
        # For a padded batch: the drafter and k that it was given, and the round at which they expire.
        self._common: tuple[Drafter, int] | None = None
        self._expiry = 0
        self._last_blocks: list[tuple[Drafter | None, int]] = []
        self._last_load = RoundLoad(0, padded=False)

    def adapt(self, costs: CostModel, padded: bool) -> None:
        """`padded` says that every row of a round costs as much as its widest."""
        self._costs, self._padded, self._expiry = costs, padded, 0
        self._last_blocks = []

    def assign(self, batch: dict[Sequence, Request], stalled: Container[Sequence] = ()) -> bool:
        """Sets each sequence's drafter and k. The stalled take no share of the budget.

        Returns False, with some left unset, if that needs the tokens of a round that is in flight.
        """
        adaptive = []
        for sequence, request in batch.items():
            if request.adaptive:
                adaptive.append(sequence)
            elif not self._assign_fixed(sequence, request):
                return False
        if not adaptive:
            return True
        self._weigh({each: one for each, one in batch.items() if each not in stalled})
        for sequence in adaptive:
            share = None if sequence in stalled else self._shares.get(sequence)
            if share and sequence.pending_tokens and not share.drafter.can_run_ahead(sequence):
                return False
            self._apply(sequence, share)
        return True

    def observe(
        self,
        rows: list[LaunchedRow],
        outcomes: list[Outcome],
        seconds: float | None,
        committed: Container[Sequence],
    ) -> None:
        """Learn from a round. One that read prompts in the same pass has no `seconds`."""
        if self._costs is None:
            return
        now = self._acceptance.round = self._acceptance.round + 1
        blocks = []
        for row, outcome in zip(rows, outcomes, strict=True):
            blocks.append((row.drafter, outcome.drafted))
            if row.drafter and row.sequence in committed:
                estimate = self._acceptance.of(row.drafter.name, row.sequence, row.request)
                estimate.note(now, row.rejection_probs, outcome.drafted, len(outcome.tokens) - 1)
        if seconds is None:
            return
        if blocks != self._last_blocks:
            self._last_blocks, self._last_load = (
                blocks,
                RoundLoad.of(len(blocks), self._padded, blocks),
            )
        self._costs.observe(self._last_load.size, self._last_load.drafting, seconds)

    def _assign_fixed(self, sequence: Sequence, request: Request) -> bool:
        """For a request with its own k. Only its tokens decide, so that a seed repeats."""
        most = min(request.k, sequence.max_length - len(sequence.tokens))
        best: Drafter | None = None
        rejection_probs: list[float] = []
        for drafter in self._candidates[request.drafter] if most else ():
            if sequence.pending_tokens and not drafter.can_run_ahead(sequence):
                return False
            offer = drafter.rejection_probs(sequence, most)
            if best is None or sum(_chances(offer, calibration=1)) > sum(
                _chances(rejection_probs, calibration=1)
            ):
                best, rejection_probs = drafter, offer
        sequence.drafter, sequence.k, sequence.rejection_probs = (
            best if rejection_probs else None,
            len(rejection_probs),
            rejection_probs,
        )
        return True

    def _apply(self, sequence: Sequence, share: _Share | None) -> None:
        sequence.optional, sequence.min_acceptance = True, []
        if share is None:
            sequence.drafter, sequence.k = None, 0
            return
        stops = share.drafter.stops_early and not self._padded
        most = min(share.slots + _SLACK * stops, self._room(sequence))
        rejection_probs = sequence.rejection_probs = share.drafter.rejection_probs(sequence, most)
        sequence.drafter, sequence.k = (
            share.drafter if rejection_probs else None,
            len(rejection_probs),
        )
        if stops:
            sequence.calibration = share.calibration
            sequence.min_acceptance = [
                share.min_acceptance[slot >= share.slots] for slot in range(len(rejection_probs))
            ]

    def _weigh(self, batch: dict[Sequence, Request]) -> None:
        """Brings `_shares` up to date."""
        costs, rows, now = self._costs, len(batch), self._acceptance.round
        if costs is None or not batch:
            return
        if self._padded and now < self._expiry and abs(rows - self._priced_rows) <= rows / 4:
            for sequence in batch.keys() - self._shares.keys():
                self._shares[sequence] = self._common_share(sequence, batch[sequence], rows)
            return
        if rows != self._priced_rows:
            self._priced_rows, self._token_seconds = rows, costs.verify(rows) / rows
            self._row_seconds = max(0, costs.verify(rows + 1) - costs.verify(rows))
        if self._padded:
            self._share_one_width(batch, costs)
        else:
            self._share_by_slot(batch, costs)

    def _share_by_slot(self, batch: dict[Sequence, Request], costs: CostModel) -> None:
        rows = len(batch)
        bids = [
            self._best_bid(sequence, request, rows, self._candidates[request.drafter])
            for sequence, request in batch.items()
            if request.adaptive
        ]
        slots = [(bid, slot) for bid in bids if bid for slot in range(len(bid.chances))]
        ranked = sorted(slots, key=lambda each: -each[0].seconds_saved[each[1]])
        budget = self._choose(self._budgets(batch, ranked, costs), costs)
        self._reprice(budget, costs)
        # Often the budget ends at a bend, where its last row was cheap and the next is dear.
        tokens = budget.size[1]
        beyond = max(0, (costs.verify(tokens + 2) - costs.verify(tokens)) / 2 - self._row_seconds)

        def share(bid: _Bid, slots: int) -> _Share:
            within = self._slot_seconds(bid.drafter, rows) * budget.rate
            return _Share(
                bid.drafter, slots, bid.calibration, (within, within + beyond * budget.rate)
            )

        counts = Counter(bid for bid, _ in ranked[: budget.slots])
        self._shares = {bid.sequence: share(bid, slots) for bid, slots in counts.items()}

    def _share_one_width(self, batch: dict[Sequence, Request], costs: CostModel) -> None:
        """Tries each drafter for all the requests that leave the choice open."""
        rows, now, choices = len(batch), self._acceptance.round, []
        for drafter in self._candidates[AUTO]:
            bids = [
                self._best_bid(sequence, request, rows, [self._drafter_for(request, drafter)])
                for sequence, request in batch.items()
                if request.adaptive
            ]
            ranked = [
                (bid, slot)
                for slot in range(_GRAPH_WIDTHS[-1])
                for bid in bids
                if bid and slot < len(bid.chances)
            ]
            budgets = self._budgets(batch, ranked, costs)
            choices.append((max(each.rate for each in budgets), drafter, ranked, budgets))
        _, drafter, ranked, budgets = max(choices, key=lambda choice: choice[0])
        budget = self._choose(budgets, costs)
        self._reprice(budget, costs)
        self._common = (drafter, ranked[budget.slots - 1][1] + 1) if budget.slots else None
        self._shares = {each: self._common_share(each, one, rows) for each, one in batch.items()}

        kept = min(rows, _MOST_ROUNDS_KEPT)
        if ranked and not budget.slots:
            kept = max(kept, _LEAST_ROUNDS_WITHOUT_DRAFTS)
        # A trial of another size begins and ends on time.
        turn, trials_begin = now % _TRIAL_EVERY, _TRIAL_EVERY - _TRIAL_ROUNDS
        self._expiry = now + min(
            kept, (trials_begin if turn < trials_begin else _TRIAL_EVERY) - turn
        )

    def _common_share(self, sequence: Sequence, request: Request, rows: int) -> _Share | None:
        """The padded batch's drafter and k, unless the drafter's prefill would not be repaid."""
        if self._common is None or not request.adaptive:
            return None
        drafter, k = self._drafter_for(request, self._common[0]), self._common[1]
        if drafter.prefill_seconds(sequence) and not self._best_bid(
            sequence, request, rows, [drafter]
        ):
            return None
        return _Share(drafter, k)

    def _drafter_for(self, request: Request, preferred: Drafter) -> Drafter:
        return preferred if request.drafter == AUTO else self._candidates[request.drafter][0]

    def _reprice(self, budget: _Budget, costs: CostModel) -> None:
        tokens, self._token_seconds = budget.size[1], 1 / budget.rate
        self._row_seconds = max(0, costs.verify(tokens) - costs.verify(tokens - 1))

    def _best_bid(
        self, sequence: Sequence, request: Request, rows: int, drafters: list[Drafter]
    ) -> _Bid | None:
        length = len(sequence.tokens)
        left = min(max(_HORIZON, length - len(request.prompt)), sequence.max_length - length)

        def bid(drafter: Drafter) -> _Bid:
            calibration = self._calibration(drafter, sequence, request)
            chances = _chances(drafter.rejection_probs(sequence, self._room(sequence)), calibration)
            chances = [each for each in chances if self._padded or each >= _LEAST_CHANCE]
            price = self._slot_seconds(drafter, rows)
            seconds_saved = [each * self._token_seconds - price for each in chances]
            setup = min(1, (1 + sum(chances[:2])) / left) * drafter.prefill_seconds(sequence)
            return _Bid(sequence, drafter, calibration, chances, seconds_saved, setup)

        # One that cannot repay its prefill would burden every budget that it was part of.
        bids = map(bid, drafters)
        sound = (each for each in bids if each.chances and (not each.setup or each.gain > 0))
        return max(sound, key=lambda each: each.gain, default=None)

    def _calibration(self, drafter: Drafter, sequence: Sequence, request: Request) -> float:
        return self._acceptance.of(drafter.name, sequence, request).calibration(
            self._acceptance.round
        )

    def _budgets(
        self, batch: dict[Sequence, Request], ranked: list[tuple[_Bid, int]], costs: CostModel
    ) -> list[_Budget]:
        fixed = [each for each in batch if each.drafter and not batch[each].adaptive]
        load = RoundLoad.of(len(batch), self._padded, [(each.drafter, each.k) for each in fixed])
        tokens, setup = float(len(batch)), 0.0
        for sequence in fixed:
            assert sequence.drafter is not None
            calibration = self._calibration(sequence.drafter, sequence, batch[sequence])
            tokens += sum(_chances(sequence.rejection_probs, calibration))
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

    def _choose(self, budgets: list[_Budget], costs: CostModel) -> _Budget:
        best = max(budgets, key=lambda each: each.rate)
        if best.rate < _GAIN_TO_DRAFT * budgets[0].rate:
            return budgets[0]
        # Now and then the best untried size gets a turn, in case the present one stands on a cliff
        # that the start-up costs do not show.
        if self._acceptance.round % _TRIAL_EVERY >= _TRIAL_EVERY - _TRIAL_ROUNDS:
            untried = [each for each in budgets[1:] if not costs.knows(each.size)]
            return max(untried, key=lambda each: each.rate, default=best)
        return best

    def _room(self, sequence: Sequence) -> int:
        """The answer's last token needs no draft: it comes as the bonus."""
        room = min(sequence.largest_k, sequence.max_length - len(sequence.tokens) - 1)
        return min(room, _GRAPH_WIDTHS[-1]) if self._padded else room

    def _slot_seconds(self, drafter: Drafter, rows: int) -> float:
        return self._row_seconds + drafter.slot_seconds(rows) / rows


def _chances(rejection_probs: list[float], calibration: float) -> list[float]:
    return list(
        accumulate(
            (max(0, 1 - calibration * rejection_prob) for rejection_prob in rejection_probs), mul
        )
    )
