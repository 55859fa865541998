"""The pacer, through an engine on a made-up machine whose clock moves by what each pass would cost."""

import time

import pytest

from draftgate.base.errors import RequestError
from draftgate.runners.protocol import ReturnLogits
from draftgate.scheduling.cost_model import CostModel
from draftgate.scheduling.draft_budget import DraftBudget
from tests.support.script import Script, ask, certain, drain, scripted, submit

SIZE = 101


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Timed(Script):
    def __init__(self, logits, clock, seconds, pages):
        super().__init__(logits, pages=pages, context=min(4096, 16 * pages), page_size=16)
        self.clock, self.seconds = clock, seconds

    def forward(self, batch, want):
        self.clock.now += self.seconds(int(batch.counts.sum()))
        return super().forward(batch, want)


def counting(context):
    return certain((context[-1] + 1) % SIZE, SIZE)


def following(context):
    """Right after a prompt that starts below 50, but for every ninth token; otherwise never."""
    return counting(context if context[0] < 50 and len(context) % 9 else [context[-1] + 1])


@pytest.fixture
def machine(monkeypatch):
    """A target's pass is free up to six tokens, and bound by compute beyond."""

    def make(draft=following, target=counting, pages=(9999, 9999), **options):
        clock = Clock()
        monkeypatch.setattr(time, "perf_counter", clock)
        engine = scripted(
            Timed(draft, clock, lambda tokens: max(0.08, tokens * 0.02), pages[0]),
            Timed(target, clock, lambda tokens: max(1, tokens / 6), pages[1]),
            **{"prefix_reuse": False, "max_draft_tokens": 6} | options,
        )
        engine.adapt()
        engine.clock = clock
        engine.pair.draft.passes.clear()
        engine.pair.target.passes.clear()
        return engine

    return make


def seconds_for(engine, prompts, **settings):
    began = engine.clock.now
    for prompt in prompts:
        submit(engine, prompt, **settings)
    drain(engine)
    return engine.clock.now - began


def test_drafting_stops_under_load_and_resumes_by_feeding_only_the_missed_tokens(machine):
    engine = machine()
    draft = engine.pair.draft

    def steps(count):
        seen = len(draft.passes)
        for _ in range(count):
            engine.step()
        return draft.passes[seen:]

    stayers = [submit(engine, [first], max_tokens=90) for first in (1, 2)]
    assert {want for want, _ in steps(5)} == {ReturnLogits.LAST}
    for _ in range(6):
        submit(engine, [3], max_tokens=12)
    assert steps(12) == []

    (want, missed), first_step, *_ = steps(1)
    assert want is ReturnLogits.NONE
    assert [12 <= count <= 13 for count in missed] == [True, True]
    assert first_step == (ReturnLogits.LAST, [1, 1])
    drain(engine)
    for first, answer in zip((1, 2), stayers, strict=True):
        assert answer.ids == list(range(first + 1, first + 91))
        assert answer.summary.receipt["num_draft_tokens"] is None


def test_the_verify_rows_go_to_the_request_whose_drafts_are_accepted(machine):
    engine = machine()
    lucky, unlucky = (submit(engine, [first], max_tokens=45) for first in (1, 51))
    while not lucky:
        engine.step()
    unlucky.generation.cancel()
    drain(engine)
    per_round = [each.summary.drafted / each.summary.receipt["rounds"] for each in (lucky, unlucky)]
    assert per_round[0] > 3 > 1.5 > per_round[1]


@pytest.mark.parametrize(("users", "least"), [(1, 2.5), (2, 1.7), (4, 1.15), (16, 1)])
def test_it_is_never_slower_than_the_target_alone(machine, users, least):
    engine, prompts = machine(), [[first] * 9 + [first + 1] for first in range(users)]
    alone = seconds_for(engine, prompts, max_tokens=40, num_draft_tokens=0)
    assert alone / seconds_for(engine, prompts, max_tokens=40, drafter="model") >= least - 1e-9


def test_no_prompt_is_read_by_a_draft_that_will_not_be_used(machine):
    engine = machine()
    seconds_for(engine, [list(range(1, 30))] * 16, max_tokens=9)  # a full batch
    seconds_for(engine, [[1, *range(2, 99)] * 9], max_tokens=4, drafter="model")  # a short answer
    seconds_for(engine, [list(range(1, 30))], num_draft_tokens=0)
    cancelled = submit(engine, [1] * 600, num_draft_tokens=5)
    engine.step()
    cancelled.generation.cancel()
    drain(engine)
    assert engine.pair.draft.passes == []


def test_a_useless_draft_is_dropped_for_its_kind_of_request_and_retried_in_the_end(machine):
    engine, settings = machine(), {"max_tokens": 30, "drafter": "model"}
    drafted = [ask(engine, [51], **settings).summary.drafted for _ in range(8)]
    assert 0 < sum(drafted[4:]) < 2 * drafted[0] + 4 * 30 / 2
    lenient = ask(engine, [51], verifier="lossy", epsilon=1, strict_tokens=0, **settings)
    assert lenient.summary.receipt["rounds"] <= 6
    assert ask(engine, [1], max_tokens=95, drafter="model").summary.accepted > 50


def test_measured_rounds_overrule_the_start_up_costs(machine):
    engine = machine(draft=counting, max_draft_tokens=5)
    engine.drafters["model"].stops_early = False
    target = engine.pair.target
    target.seconds = lambda tokens: 4 if tokens > 4 else 1  # a cliff that start-up did not see
    ask(engine, [1], max_tokens=1500, drafter="model")
    widths = [counts[0] for _, counts in target.passes]
    assert widths[0] > 4
    assert widths[-150:].count(4) > 120


def test_auto_copies_what_repeats_and_asks_the_model_otherwise(machine):
    answer = ask(machine(), [1], max_tokens=300)
    by_drafter = answer.summary.receipt["drafted_by"]
    assert answer.ids == [token % SIZE for token in range(2, 302)]
    assert by_drafter["lookup"] > by_drafter["model"] > 80
    assert sum(by_drafter.values()) == answer.summary.drafted


def test_the_model_stops_after_a_token_that_it_is_unsure_of(machine):
    def unsure_of_fourths(context):
        return [each / 200 if len(context) % 4 == 0 else each for each in counting(context)]

    engine = machine(draft=unsure_of_fourths)
    submit(engine, [1], max_tokens=40, drafter="model")
    engine.step()
    assert engine.pair.target.passes == [(ReturnLogits.ALL, [1 + 4])]
    assert len(engine.pair.draft.passes) == 4
    drain(engine)
    fixed = ask(engine, [1], max_tokens=7, num_draft_tokens=6)
    assert fixed.summary.receipt["by_position"]["model"]["drafted"] == [1] * 6


@pytest.mark.parametrize("drafter", ["model", "lookup", "auto"])
def test_a_seeded_request_keeps_its_drafts_under_load(machine, drafter):
    engine = machine()
    settings = {"seed": 1, "temperature": 3, "max_tokens": 30, "drafter": drafter}
    alone = ask(engine, [1, 2, 3, 1, 2], **settings)
    crowded = submit(engine, [1, 2, 3, 1, 2], **settings)
    seconds_for(engine, [[3]] * 8, max_tokens=40)
    assert (crowded.ids, crowded.summary) == (alone.ids, alone.summary)
    assert alone.summary.drafted


def test_the_cap_holds_for_chosen_and_asked_lengths(machine):
    engine = machine(max_draft_tokens=4)
    ask(engine, [1], max_tokens=160)
    assert max(max(counts) for _, counts in engine.pair.target.passes) == 1 + 4
    with pytest.raises(RequestError, match="num_draft_tokens: must be at most 4"):
        submit(engine, [1], num_draft_tokens=5)


def test_drafting_that_has_become_dear_is_given_up(machine):
    engine, settings = machine(), {"max_tokens": 400, "drafter": "model"}
    engine.pair.draft.seconds = lambda tokens: 1.2
    seconds_for(engine, [[1]], **settings)
    widths = [counts[0] for _, counts in engine.pair.target.passes]
    assert widths[0] > 1
    assert widths.count(1) > 0.7 * len(widths)  # the rest are retries, as old timings expire


def test_a_prompt_that_is_not_worth_the_drafts_reading_holds_nobody_else_back(machine):
    engine = machine(prefill_tokens=4000)
    long, short = (submit(engine, [1] * size, max_tokens=20, drafter="model") for size in (3000, 1))
    drain(engine)
    assert long.summary.drafted == 0 < short.summary.accepted


@pytest.mark.parametrize("ahead", [False, True])
def test_under_graphs_the_rows_share_one_of_a_few_widths_whoever_is_copying(machine, ahead):
    engine = machine(max_draft_tokens=16)
    engine.pair.target.capturable, engine.runs_ahead = True, ahead
    engine.pair.target.seconds = lambda tokens: max(1, tokens / 32)
    engine.pair.draft.seconds = lambda tokens: 0.08
    engine.adapt()
    prompts = [[1, 2, 3] * 9 + [1], *([first] for first in range(4, 11))]
    answers = [submit(engine, prompt, max_tokens=60) for prompt in prompts]
    engine.pair.target.passes.clear()
    drain(engine)
    assert all(each.summary.receipt["rounds"] < 30 for each in answers)
    rounds = [counts for want, counts in engine.pair.target.passes if want is ReturnLogits.ALL]
    assert {max(counts) for counts in rounds[:12]} <= {2, 3, 4, 5, 7, 9}


def test_a_drafter_that_raises_fails_its_batch_and_not_the_engine(machine):
    engine = machine()
    engine.drafters["lookup"].rejection_probs = lambda *arguments: 1 / 0
    assert "division by zero" in str(ask(engine, [1])[-1].error)
    assert ask(engine, [1], max_tokens=3, drafter="model").ids == [2, 3, 4]


def test_those_who_wait_for_pages_do_not_stop_the_others_drafting(machine):
    engine = machine(pages=(999, 7))
    first, *_ = [submit(engine, [start] * 70, max_tokens=30) for start in range(1, 9)]
    drain(engine)
    assert first.summary.receipt["rounds"] < 12


def test_a_full_draft_cache_stops_drafting_and_preempts_nobody(machine):
    engine = machine(pages=(5, 999))
    answers = [submit(engine, [start], max_tokens=70) for start in (1, 2)]
    drain(engine)
    assert [each.generation.sequence.preemptions for each in answers] == [0, 0]
    assert [each.ids for each in answers] == [[*range(at, at + 70)] for at in (2, 3)]


def test_the_draft_reads_a_prefix_once_for_all_who_arrive_with_it(machine):
    engine = machine(prefix_reuse=True, prefill_tokens=64)
    shared = [1] * 256
    ask(engine, shared, max_tokens=1, num_draft_tokens=0)
    settings = {"max_tokens": 8, "num_draft_tokens": 3, "drafter": "model"}
    answers = [submit(engine, [*shared, last], **settings) for last in (2, 3, 4)]
    drain(engine)
    assert (
        sum(sum(counts) for want, counts in engine.pair.draft.passes if want is ReturnLogits.NONE)
        < 300
    )
    assert [each.ids for each in answers] == [[*range(at, at + 8)] for at in (3, 4, 5)]


@pytest.mark.parametrize("ahead", [False, True])
def test_no_round_is_charged_for_the_prefill_before_it(machine, monkeypatch, ahead):
    timed = []
    monkeypatch.setattr(CostModel, "observe", lambda *arguments: timed.append(arguments[-1]))
    engine = machine(prefill_tokens=64)
    engine.runs_ahead = ahead
    receipt = ask(engine, [1] * 100, max_tokens=21, num_draft_tokens=2).summary.receipt
    assert timed[:-1] == pytest.approx([1 + 2 * 0.08] * (receipt["rounds"] - 1))


def test_a_padded_batch_runs_ahead_and_is_weighed_only_every_few_rounds(machine, monkeypatch):
    engine, weighings, waits = machine(), [], []
    engine.pair.target.capturable = engine.runs_ahead = True
    engine.pair.target.seconds = lambda tokens: max(1, tokens / 200)
    engine.pair.draft.seconds = lambda tokens: 0.08
    engine.adapt()
    weigh, plan = DraftBudget._one_k, engine._plan
    monkeypatch.setattr(DraftBudget, "_one_k", lambda *given: weighings.append(1) or weigh(*given))
    engine._plan = lambda in_line: plan(in_line) or waits.append(in_line)
    answers = [submit(engine, [first], max_tokens=95) for first in range(16)]
    drain(engine)
    rounds = max(each.summary.receipt["rounds"] for each in answers)
    assert all(each.summary.accepted > 60 for each in answers)
    assert len(waits) <= 2 <= len(weighings) < rounds / 3
