"""Decides who runs in each step. Integers only: no tensors, no text, no clock.

A cache has one count of computed tokens for each sequence. Prefill, rollback, a drafter catching up
and the return from a preemption are all that count being behind the sequence's length.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from draftgate.base.options import MAX_DRAFT_TOKENS
from draftgate.runners.pages import Chunk, Holding, PagePool

if TYPE_CHECKING:
    from draftgate.drafters.protocol import Drafter
    from draftgate.text.constraint import Constraint

_LAG = 1  # a round feeds the target the last token, and then the drafts


@dataclass(eq=False)
class Sequence:
    """To a drafter it is a `Followed`, which describes the fields that the pacer sets."""

    tokens: list[int]
    max_length: int
    largest_k: int = MAX_DRAFT_TOKENS
    needs_draft_bonus: bool = False
    salt: bytes = b""
    constraint: "Constraint | None" = None
    scoring: bool = False  # its prompt's logits are still wanted, and no cache holds those
    leader: "Sequence | None" = None  # reads the same prompt first, for this one to reuse
    drafter: "Drafter | None" = None  # this step's; None if k is 0
    k: int = 0
    optional: bool = False  # the pacer chose that k, and the request did not
    doubt: float = 1
    stakes: list[float] = field(default_factory=list)
    preemptions: int = 0
    held_pages: int = 0  # of the target's cache, when it last ran
    reused_pages: int = 0  # those of them that it found already filled
    cached_tokens: int = 0  # of its prompt, that it did not have to read
    target: Holding = field(init=False)

    def __post_init__(self) -> None:
        self.target = Holding(self.tokens, self.salt)


class Plan(NamedTuple):
    prefill: list[Chunk]  # the target's
    round: list[Sequence]  # those that the target is ready for, once that has run


class Scheduler:
    def __init__(
        self,
        target: PagePool,
        drafters: Iterable["Drafter"],
        max_batch_size: int,
        prefill_tokens: int,
    ) -> None:
        self.target, self._drafters = target, list(drafters)
        self.max_batch_size = max_batch_size
        self._prefill_tokens = prefill_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._short_of_pages = False

    @property
    def foreseen(self) -> list[Sequence]:
        """Those who run, and those who are about to."""
        free = min(self.max_batch_size, self.target.capacity.pages) - len(self.running)
        return [*self.running, *islice(self.waiting, free)]

    @property
    def stalled(self) -> set[Sequence]:
        """Those of the foreseen who last waited for pages, and likely will again."""
        return {*self.foreseen[len(self.running) :]} if self._short_of_pages else set()

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> Plan:
        self._short_of_pages = not (self._keep_running() and self._admit())
        chunks = self.target.chunks(
            [each.target for each in self.running], self._prefill_tokens, _LAG
        )
        read = {chunk.holding: chunk.size for chunk in chunks}
        for each in self.running:
            each.held_pages = len(each.target.pages)
        ready = [
            each for each in self.running if each.target.unread - read.get(each.target, 0) <= _LAG
        ]
        return Plan(chunks, ready)

    def committed(self, sequence: Sequence, added: int) -> None:
        """A round added so many tokens. Whatever the models saw beyond them is rolled back."""
        self.target.advance(sequence.target, len(sequence.tokens) - _LAG)
        if sequence.drafter:
            sequence.drafter.commit(sequence, added)

    def _keep_running(self) -> bool:
        """Find every running sequence its pages, at the newest ones' cost. True if all fit."""
        wanted, served = len(self.running), 0
        while served < len(self.running):
            if self._reserve(self.running[served]):
                served += 1
                continue
            victim = self.running.pop()
            victim.preemptions += 1
            self._release(victim)
            self.waiting.appendleft(victim)
        return served == wanted

    def _admit(self) -> bool:
        """False if it stopped for want of pages."""
        # Stopping at the prefill budget lets later arrivals reuse what this step computes.
        backlog = sum(sequence.target.unread - _LAG for sequence in self.running)
        while (
            self.waiting
            and len(self.running) < self.max_batch_size
            and backlog < self._prefill_tokens
        ):
            sequence = self.waiting[0]
            leader = sequence.leader
            if leader and leader.target.unread > _LAG and leader in self.running:
                break
            if not sequence.scoring:
                self.target.adopt_prefix(sequence.target)
            reused = len(sequence.target.pages)
            if not self._reserve(sequence):
                self._release(sequence)
                return False
            sequence.reused_pages = reused
            if not sequence.preemptions:
                sequence.cached_tokens = sequence.target.computed
            self.running.append(self.waiting.popleft())
            backlog += sequence.target.unread - _LAG
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        # A request's own k never shrinks for want of pages, so that a seed repeats.
        if not self.target.grow(sequence.target, len(sequence.tokens) + sequence.k):
            return False
        if sequence.drafter is None or sequence.drafter.reserve(sequence):
            return True
        if sequence.optional:
            sequence.drafter, sequence.k = None, 0
        return sequence.optional

    def _release(self, sequence: Sequence) -> None:
        self.target.release(sequence.target)
        for drafter in self._drafters:
            drafter.release(sequence)
