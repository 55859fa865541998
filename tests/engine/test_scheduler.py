"""Pages and plans, in plain integers."""

import subprocess
import sys

from draftgate.runners.pages import CacheCapacity, PagePool, PageTable
from draftgate.scheduling.scheduler import Scheduler, Sequence


def scheduler(pages=20, batch=4, prefill=100):
    return Scheduler(PagePool(CacheCapacity(4, pages, 64), reuse=True), [], batch, prefill)


def add(to, tokens, salt=b""):
    sequence = Sequence(list(tokens), 64, salt=salt, k=2)
    to.add(sequence)
    return sequence


def step(of):
    plan = of.plan(of.next_in_line())
    of.target_pool.mark_prefilled(plan.prefill)
    for sequence in plan.round:
        sequence.tokens.append(99)
        of.committed(sequence)
    return plan


def test_it_needs_no_torch():
    check = "import sys, draftgate.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_long_prompt_is_read_in_chunks_while_others_keep_generating():
    subject = scheduler(prefill=8)
    short = add(subject, [1])
    long = add(subject, range(21))
    plans = [step(subject) for _ in range(3)]
    assert [plan.prefill for plan in plans] == [
        [(long.target_table, 0, 8)],
        [(long.target_table, 8, 8)],
        [(long.target_table, 16, 4)],
    ]
    assert [plan.round for plan in plans] == [[short], [short], [short, long]]


def test_a_prefix_is_reused_but_not_the_last_token_and_not_across_salts():
    subject = scheduler(pages=40)
    add(subject, range(12))
    step(subject)
    same, longer = add(subject, range(12)), add(subject, [*range(12), 50, 51])
    salted = add(subject, range(12), salt=b"tenant")
    plan = step(subject)
    assert plan.prefill == [
        (same.target_table, 8, 3),
        (longer.target_table, 12, 1),
        (salted.target_table, 0, 11),
    ]


def test_the_newest_is_preempted_and_returns_first():
    subject = scheduler(pages=4, batch=2)
    old, new, later = (add(subject, [n] * 6) for n in range(3))
    assert step(subject).round == [old, new]
    assert step(subject).round == [old]
    assert list(subject.waiting[None]) == [new, later]
    subject.remove(old)
    assert step(subject).round == [new]


def test_eviction_takes_a_prefix_from_its_end():
    pool, tokens = PagePool(CacheCapacity(2, 4, 8), reuse=True), list(range(7))
    first, other, again = PageTable(tokens), PageTable([]), PageTable(tokens)
    assert pool.grow(first, 7)
    assert not pool.grow(other, 1)
    pool.advance(first, 6)
    pool.release(first)
    assert pool.grow(other, 4)
    pool.adopt_prefix(again)
    assert again.computed == 4
    assert not set(again.pages) & set(other.pages)


def test_old_prefixes_give_way_before_new_memory_is_touched_but_live_requests_may_take_it_all():
    pool = PagePool(CacheCapacity(2, 50, 100, warm_pages=4), reuse=True)
    for first in range(10):
        page_table = PageTable([first] * 5)
        assert pool.grow(page_table, 4)
        assert max(page_table.pages) < 4
        pool.advance(page_table, 4)
        pool.release(page_table)
    latest = PageTable([9] * 5)
    pool.adopt_prefix(latest)
    assert latest.computed == 4
    assert pool.grow(latest, 100)
