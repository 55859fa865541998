"""Decides who runs in each step. Integers only: no tensors, no text, no clock.

Each sequence has one count of computed tokens per model. Prefill, rollback, the draft catching up
and the return from a preemption are all that count being behind the sequence's length.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from draftgate.runners.pages import Holding, PagePool

# The tokens that a round can feed each model before its drafts: the last one, and for the draft
# also the one before, which it never saw if the previous round accepted everything.
TARGET_LAG = 1
DRAFT_LAG = 2


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    max_length: int
    max_drafts: int  # the k that was asked for, or chosen for the load
    needs_draft_bonus: bool = False
    salt: bytes = b""
    k: int = 0  # the k of this step's round
    target: Holding = field(default_factory=Holding)
    draft: Holding = field(default_factory=Holding)
    preemptions: int = 0
    held_pages: int = 0  # of the target's cache, when it last ran
    reused_pages: int = 0  # those of them that it found already filled

    @property
    def draft_steps(self) -> int:
        return self.k + self.needs_draft_bonus if self.k else 0


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    size: int
    pool: PagePool
    holding: Holding

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass
class Plan:
    target_prefill: list[Chunk]
    draft_prefill: list[Chunk]
    round: list[Sequence]  # ready once the prefill has run


class Scheduler:
    def __init__(
        self, target: PagePool, draft: PagePool, max_batch_size: int, prefill_tokens: int
    ) -> None:
        self.target, self.draft = target, draft
        self.max_batch_size = max_batch_size
        self._prefill_tokens = prefill_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    @property
    def foreseen(self) -> list[Sequence]:
        """Those who run, and those who are about to."""
        free = min(self.max_batch_size, self.target.capacity.pages) - len(self.running)
        return [*self.running, *islice(self.waiting, free)]

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> Plan:
        if self._keep_running():
            self._admit()
        target_prefill, target_behind = self._prefill(
            self.target, [(each, each.target) for each in self.running], TARGET_LAG
        )
        draft_prefill, draft_behind = self._prefill(
            self.draft, [(each, each.draft) for each in self.running if each.k], DRAFT_LAG
        )
        behind = target_behind | draft_behind
        ready = [each for each in self.running if each not in behind]
        for each in self.running:
            each.held_pages = len(each.target.pages)
        return Plan(target_prefill, draft_prefill, ready)

    def prefilled(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            chunk.pool.advance(chunk.holding, chunk.end, chunk.sequence.tokens, chunk.sequence.salt)

    def committed(self, sequence: Sequence, count: int) -> None:
        """A round added `count` tokens. Whatever the models saw beyond them is rolled back."""
        tokens, salt = sequence.tokens, sequence.salt
        self.target.advance(sequence.target, len(tokens) - 1, tokens, salt)
        if sequence.k:
            fed = len(tokens) - count + sequence.draft_steps - 1
            self.draft.advance(sequence.draft, min(fed, len(tokens) - 1), tokens, salt)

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

    def _admit(self) -> None:
        # Stopping at the prefill budget lets later arrivals reuse what this step computes.
        backlog = sum(_unread(sequence) for sequence in self.running)
        while (
            self.waiting
            and len(self.running) < self.max_batch_size
            and backlog < self._prefill_tokens
        ):
            sequence = self.waiting[0]
            self.target.adopt_prefix(sequence.target, sequence.tokens, sequence.salt)
            reused = len(sequence.target.pages)
            if not self._reserve(sequence):
                self._release(sequence)
                return
            sequence.reused_pages = reused
            self.running.append(self.waiting.popleft())
            backlog += _unread(sequence)

    def _reserve(self, sequence: Sequence) -> bool:
        # k shrinks for the sequence's own reasons, never for want of pages, so that a seed repeats.
        length = len(sequence.tokens)
        room = min(sequence.max_length, self.draft.capacity.context) - length
        sequence.k = max(0, min(sequence.max_drafts, room))
        if not self.target.grow(sequence.target, length + sequence.k):
            return False
        if not sequence.k:
            return True
        if not sequence.draft.pages:
            self.draft.adopt_prefix(sequence.draft, sequence.tokens, sequence.salt)
        return self.draft.grow(sequence.draft, length + sequence.k)

    def _prefill(
        self, pool: PagePool, holdings: list[tuple[Sequence, Holding]], lag: int
    ) -> tuple[list[Chunk], set[Sequence]]:
        """Spend one model's budget, oldest first. Also returns those that are still behind."""
        budget = self._prefill_tokens
        chunks, behind = [], set()
        for sequence, holding in holdings:
            missing = len(sequence.tokens) - holding.computed
            if missing <= lag:
                continue
            if count := min(missing - 1, budget):
                chunks.append(Chunk(sequence, holding.computed, count, pool, holding))
                budget -= count
            if missing - count > lag:
                behind.add(sequence)
        return chunks, behind

    def _release(self, sequence: Sequence) -> None:
        self.target.release(sequence.target)
        self.draft.release(sequence.draft)


def _unread(sequence: Sequence) -> int:
    return len(sequence.tokens) - TARGET_LAG - sequence.target.computed
