"""Adaptive k, on a made-up machine whose clock moves by what each pass would cost."""

import time

import pytest

from draftgate.base.errors import RequestError
from draftgate.engine.pacer import Costs, Pacer, Row, Work
from draftgate.runners.protocol import Want
from tests.support.script import Script, ask, certain, drain, scripted, submit

# A pass is free up to six tokens and bound by compute beyond. Above four rows, drafting only loses.
COSTS = Costs(target={1: 1.0, 6: 1.0, 12: 2.0}, draft={1: 0.1, 4: 0.1, 5: 0.5})


def counting(context):
    return certain(sum(context) % 7, 7)


def mostly_right(context):
    return counting(context) if len(context) % 9 else counting([*context, 1])


@pytest.fixture
def engine(monkeypatch):
    def clock():
        seconds = 0
        for runner, curve in ((made.pair.target, COSTS.target), (made.pair.draft, COSTS.draft)):
            only = Costs(curve, curve)
            seconds += sum(only.of(Work(1, sum(counts), 0)) for _, counts in runner.passes)
        return seconds

    made = scripted(
        Script(mostly_right, pages=999),
        Script(counting, pages=999),
        prefix_reuse=False,
        max_draft_tokens=4,
    )
    made.adapt(COSTS)
    monkeypatch.setattr(time, "perf_counter", clock)
    return made


def test_drafting_stops_under_load_and_resumes_by_feeding_only_the_missed_tokens(engine):
    draft = engine.pair.draft

    def steps(count):
        seen = len(draft.passes)
        for _ in range(count):
            engine.step()
        return draft.passes[seen:]

    stayers = [submit(engine, [first], max_tokens=90) for first in (1, 2)]
    assert {want for want, _ in steps(5)} == {Want.LAST}

    for _ in range(6):
        submit(engine, [3], max_tokens=12)
    assert steps(12) == []

    sequences = [answer.generation.sequence for answer in stayers]
    missed = [len(each.tokens) - each.draft.computed for each in sequences]
    assert all(12 < count <= 14 for count in missed)
    catching_up, first_step, *_ = steps(1)
    assert catching_up == (Want.NONE, [count - 1 for count in missed])
    assert first_step == (Want.LAST, [1, 1])

    drain(engine)
    for first, answer in zip((1, 2), stayers, strict=True):
        assert answer.ids == ask(engine, [first], max_tokens=90, num_draft_tokens=0).ids
        assert answer.summary.receipt["num_draft_tokens"] is None


def test_a_seeded_request_keeps_its_k_under_load(engine):
    settings = {"seed": 1, "temperature": 9, "max_tokens": 30}
    alone = ask(engine, [1], **settings)
    crowded = submit(engine, [1], **settings)
    for _ in range(8):
        submit(engine, [3], max_tokens=40)
    drain(engine)
    assert (crowded.ids, crowded.summary) == (alone.ids, alone.summary)


def test_the_cap_holds_for_chosen_and_asked_lengths(engine):
    ask(engine, [1], max_tokens=60)
    assert max(max(counts) for _, counts in engine.pair.target.passes) == 1 + 4
    with pytest.raises(RequestError, match="num_draft_tokens: must be at most 4"):
        submit(engine, [1], num_draft_tokens=5)


def simulate(pacer, rounds, accepted, seconds=COSTS.of):
    chosen = []
    for _ in range(rounds):
        k = pacer.choose([Row("lossless", None)])
        pacer.observe([Row("lossless", k)], [min(k, accepted)], seconds(Work(1, k + 1, k)))
        chosen.append(k)
    return chosen


def test_a_useless_draft_is_dropped_rarely_retried_and_taken_back_when_it_improves():
    pacer = Pacer(COSTS, 16, padded=False)
    settled = simulate(pacer, 1000, accepted=0)[200:]
    assert 0.7 < settled.count(0) / len(settled) < 1
    assert simulate(pacer, 400, accepted=16)[-1] >= 5


def test_measured_rounds_overrule_the_start_up_costs():
    def with_a_cliff(work):
        return COSTS.of(work) * (3 if work.tokens > 3 else 1)

    assert simulate(Pacer(COSTS, 16, padded=False), 1, accepted=4)[0] > 2
    assert (
        simulate(Pacer(COSTS, 16, padded=False), 1500, accepted=4, seconds=with_a_cliff)[
            500:
        ].count(2)
        > 800
    )
