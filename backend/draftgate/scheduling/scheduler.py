"""Decides who runs in each step. Integers only: no tensors, no text, no clock.

A cache has one count of computed tokens for each sequence. Prefill, rollback, a drafter catching up
and the return from a preemption are all that count being behind the sequence's length.

API keys share the batch and the prefill evenly. Within one key, the first to come is served first.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from draftgate.base.options import MAX_DRAFT_TOKENS
from draftgate.runners.pages import PagePool, PageTable, PrefillChunk

if TYPE_CHECKING:
    from draftgate.drafters.protocol import Drafter
    from draftgate.text.constraint import Constraint

_LEFT_FOR_ROUND = 1  # prefill leaves a sequence's last token for the round, which starts from it

ApiKey = str | None  # its name, or None on a server that has no keys


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One answer's tokens and cache pages. `SequenceView` describes the fields that drafters read."""

    tokens: list[int]
    max_length: int
    largest_k: int = MAX_DRAFT_TOKENS
    needs_draft_bonus: bool = False
    api_key: ApiKey = None
    salt: bytes = b""
    constraint: "Constraint | None" = None
    scoring: bool = False  # its prompt's log-probabilities are wanted, so no prefix is reused
    first_answer: "Sequence | None" = None  # of its request, whose cached prompt it reuses
    drafter: "Drafter | None" = None  # this step's; None if k is 0
    k: int = 0
    rejection_probs: list[float] = field(default_factory=list)  # for those k slots
    k_is_adaptive: bool = False  # the pacer chose that k, and the request did not
    rejection_scale: float = 1
    break_even: list[float] = field(default_factory=list)
    pending_tokens: int = 0
    preemptions: int = 0
    reused_pages: int = 0  # of the target's cache, that it found already filled
    cached_tokens: int = 0  # of its prompt, that it did not have to read
    target_table: PageTable = field(init=False)

    def __post_init__(self) -> None:
        self.target_table = PageTable(self.tokens, self.salt)

    def plan_drafts(self, drafter: "Drafter | None", rejection_probs: list[float]) -> None:
        """The next round is to draft one token for each of these probabilities."""
        self.drafter = drafter if rejection_probs else None
        self.k, self.rejection_probs = len(rejection_probs), rejection_probs

    @property
    def reserved_length(self) -> int:
        return min(len(self.tokens) + self.pending_tokens + self.k, self.max_length)


class StepPlan(NamedTuple):
    prefill: list[PrefillChunk]  # for the target
    round: list[Sequence]  # the sequences whose prompts are read once that prefill has run


class Scheduler:
    def __init__(
        self,
        target: PagePool,
        drafters: Iterable["Drafter"],
        max_batch_size: int,
        prefill_tokens: int,
        on_release: Callable[[Sequence], None] = lambda sequence: None,
    ) -> None:
        """`on_release` is called for each sequence that has ended or been preempted."""
        self.target_pool, self._drafters = target, list(drafters)
        self.max_batch_size = max_batch_size
        self._prefill_tokens, self._on_release = prefill_tokens, on_release
        self.waiting: dict[ApiKey, deque[Sequence]] = {}  # no queue is empty
        self.running: list[Sequence] = []  # oldest first
        self.short_of_room = False  # the last plan lacked pages, or had to preempt

    def add(self, sequence: Sequence) -> None:
        self.waiting.setdefault(sequence.api_key, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self._stop_waiting(sequence)
        self._release(sequence)

    def next_in_line(self) -> list[Sequence]:
        """The waiting sequences that the next plan may admit, in order.

        The key with the fewest running goes first, and in a full batch it takes a place from a key
        that has at least two more.
        """
        if not self.waiting:
            return []
        places = min(self.max_batch_size, self.target_pool.capacity.pages)
        counts, line = self._running_by_key(), []
        queues = {key: iter(queue) for key, queue in self.waiting.items()}
        while queues:
            key = min(queues, key=counts.__getitem__)
            if (sequence := next(queues[key], None)) is None:
                del queues[key]
                continue
            if counts.total() >= places:
                richest, most = counts.most_common(1)[0]
                if most < counts[key] + 2:
                    break
                counts[richest] -= 1
            counts[key] += 1
            line.append(sequence)
        return line

    def plan(self, in_line: list[Sequence], ahead: bool = False) -> StepPlan | None:
        """`in_line` is from `next_in_line`. `ahead` says that a round is in flight.

        Returns None if that round must be committed first, which may free pages or places. So nobody
        is preempted, or kept waiting for pages, because of tokens that the round might only add.
        """
        if self.short_of_room:
            if ahead:
                return None
            self._trim()
        self.short_of_room = not (self._keep_running(ahead) and self._admit(in_line, ahead))
        if self.short_of_room and ahead:
            return None
        behind = [each for each in self.running if each.target_table.unread > _LEFT_FOR_ROUND]
        chunks = self._share_prefill(behind)
        read = {chunk.page_table: chunk.size for chunk in chunks}
        unready = {
            each
            for each in behind
            if each.target_table.unread - read.get(each.target_table, 0) > _LEFT_FOR_ROUND
        }
        # A round in flight adds at least one token, which may be all that the sequence has room for.
        ready = [
            each
            for each in self.running
            if each not in unready
            and len(each.tokens) + bool(each.pending_tokens) < each.max_length
        ]
        return StepPlan(chunks, ready)

    def committed(self, sequence: Sequence) -> None:
        """A round has added its tokens. Whatever the target saw beyond them is rolled back."""
        self.target_pool.advance(sequence.target_table, len(sequence.tokens) - _LEFT_FOR_ROUND)

    def _keep_running(self, ahead: bool) -> bool:
        """Reserves pages for every running sequence, preempting where needed. True if all fitted."""
        preempted: set[Sequence] = set()
        for sequence in self.running.copy():
            while sequence not in preempted and not self._reserve(sequence):
                if ahead:
                    return False
                preempted.add(victim := self._next_victim())
                self._preempt(victim)
        return not preempted

    def _admit(self, in_line: list[Sequence], ahead: bool) -> bool:
        """Starts waiting sequences. False if pages ran out, or if a preemption had to be put off."""
        if not in_line:
            return True
        backlogs: Counter[ApiKey] = Counter()
        for sequence in self.running:
            backlogs[sequence.api_key] += sequence.target_table.unread - _LEFT_FOR_ROUND
        for sequence in in_line:
            key, first_answer = sequence.api_key, sequence.first_answer
            awaits_first_answer = (
                first_answer
                and (first_answer.target_table.unread > _LEFT_FOR_ROUND or first_answer.scoring)
                and first_answer in self.running
            )
            # Waiting for the prefill lets later arrivals reuse what this step computes.
            if (
                awaits_first_answer
                or backlogs[key] >= self._prefill_tokens
                or sequence is not self.waiting[key][0]
            ):
                continue
            while not (has_place := len(self.running) < self.max_batch_size) or not self._start(
                sequence
            ):
                counts = self._running_by_key()
                if max(counts.values(), default=0) < counts[key] + 2:
                    lacks_pages = has_place
                    return not lacks_pages
                if ahead:
                    return False
                self._preempt(self._next_victim())
            backlogs[key] += sequence.target_table.unread - _LEFT_FOR_ROUND
        return True

    def _start(self, sequence: Sequence) -> bool:
        if not sequence.scoring:
            self.target_pool.adopt_prefix(sequence.target_table)
        reused = len(sequence.target_table.pages)
        if not self._reserve(sequence):
            self._release(sequence)
            return False
        sequence.reused_pages = reused
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.target_table.computed
        self._stop_waiting(sequence)
        self.running.append(sequence)
        return True

    def _share_prefill(self, behind: list[Sequence]) -> list[PrefillChunk]:
        """Each key gets an equal part of the budget, and passes on what it does not need."""
        by_key: dict[ApiKey, list[PageTable]] = {}
        for sequence in behind:
            by_key.setdefault(sequence.api_key, []).append(sequence.target_table)
        backlogs = sorted(
            by_key.values(), key=lambda page_tables: sum(one.unread for one in page_tables)
        )
        chunks, budget = [], self._prefill_tokens
        for served, page_tables in enumerate(backlogs):
            share = math.ceil(budget / (len(backlogs) - served))
            own = self.target_pool.plan_prefill(page_tables, share, _LEFT_FOR_ROUND)
            chunks += own
            budget -= sum(chunk.size for chunk in own)
        return chunks

    def _reserve(self, sequence: Sequence) -> bool:
        # A request's own k never shrinks for want of pages, so that a seed repeats.
        if not self.target_pool.grow(sequence.target_table, sequence.reserved_length):
            return False
        if sequence.drafter is None or sequence.drafter.reserve(sequence):
            return True
        if sequence.k_is_adaptive:
            sequence.plan_drafts(None, [])
        return sequence.k_is_adaptive

    def _trim(self) -> None:
        """Take back the pages that were set aside for tokens which the last round did not add."""
        for sequence in self.running:
            self.target_pool.trim(sequence.target_table, sequence.reserved_length)
            for drafter in self._drafters:
                if drafter.cache and (page_table := drafter.page_table(sequence)):
                    drafter.cache.trim(page_table, sequence.reserved_length)

    def _running_by_key(self) -> Counter[ApiKey]:
        return Counter(sequence.api_key for sequence in self.running)

    def _next_victim(self) -> Sequence:
        """The newest sequence of the key that has the most running."""
        counts = self._running_by_key()
        return max(reversed(self.running), key=lambda sequence: counts[sequence.api_key])

    def _preempt(self, victim: Sequence) -> None:
        self.running.remove(victim)
        victim.preemptions += 1
        self._release(victim)
        self.waiting.setdefault(victim.api_key, deque()).appendleft(victim)

    def _stop_waiting(self, sequence: Sequence) -> None:
        # Its key goes to the back, so that keys with as many running take turns.
        queue = self.waiting.pop(sequence.api_key)
        queue.remove(sequence)
        if queue:
            self.waiting[sequence.api_key] = queue

    def _release(self, sequence: Sequence) -> None:
        self.target_pool.release(sequence.target_table)
        for drafter in self._drafters:
            drafter.release(sequence)
        self._on_release(sequence)
