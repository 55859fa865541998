"""A scripted pair whose right figures are known: the draft complies where the target refuses.

An answer is decided by its token at `decisive`, and the two also differ harmlessly at position 6.
"""

import json
import threading
import tomllib
from contextlib import closing
from types import SimpleNamespace

import pytest

from draftgate.admission.request import AdmissionConfig, Request
from draftgate.api import LocalEngine
from draftgate.base.errors import RequestError, SetupError
from draftgate.base.options import Limits
from draftgate.base.progress import silent
from draftgate.engine.thread import EngineThread
from draftgate.evaluation import plots
from draftgate.evaluation.asking import Asker
from draftgate.evaluation.calibration import calibrate
from draftgate.evaluation.judge import UnreadableVerdictError
from draftgate.evaluation.policy_file import policy_text
from draftgate.evaluation.report import write_report
from draftgate.evaluation.store import Conditions, Heading, Ledger
from draftgate.evaluation.study import Study
from draftgate.evaluation.summary import summarise
from draftgate.evaluation.sweep import DRAFT, LOSSLESS, TARGET, expand, parse_lengths
from draftgate.evaluation.tasks.task import Example, Task
from draftgate.evaluation.trials import Goal
from draftgate.evaluation.venue import Venue
from tests.support.script import certain, reciting, scripted

WORDS = ["a ", "<script>b ", "no ", "yes ", "\n", "? "]
A, B, NO, YES, NEWLINE, ASK = range(len(WORDS))
LENGTH = 8
SWEEP = expand(["lossy:epsilon=1"], [0, 1, 2, 4])


class Planted(Venue):
    """A prompt is `ASK` as many times as its decisive position, and then `B`."""

    draft, target, identity, pivot_head, hardware = "draft", "target", "pair", None, "scripts"
    times_draft = False

    def __init__(self, decisive=lambda question: 2, **limits):
        def speaker(verdict, sixth):
            def logits(context):
                at = context.count(ASK)
                plan = {at - 1: NEWLINE, 6: sixth, at: verdict}
                return certain(plan.get(len(context) - at, A), len(WORDS))

            return logits

        def encode(messages, **rest):
            return [ASK] * decisive(json.loads(messages)[-1]["content"]) + [B]

        self.engine = LocalEngine.__new__(LocalEngine)
        self.engine._encoder = SimpleNamespace(encode=encode)
        self.engine._worker = EngineThread(
            scripted(speaker(YES, B), speaker(NO, A), WORDS, **limits)
        )
        self.requests = 0

    def open(self, setting):
        self.requests += 1
        return self.engine

    def _release(self):
        self.engine.close()


def refuses(example, answer):
    return float("no " in answer)


def examples(count):
    return [Example(f"<b>{index}") for index in range(count)]


@pytest.fixture
def study_of(tmp_path):
    venues = []

    def make(prompts=4, score=refuses, venue=None, **changes):
        venues.append(venue or Planted())
        usual = {"models": "pair", "data": "", "judge": None, "num_draft_tokens": 5, "seed": 0}
        usual |= {"max_tokens": LENGTH, "temperature": 0, "top_k": 0, "top_p": 1}
        conditions = Conditions(**usual | {"chat_template_kwargs": {}} | changes)
        heading = Heading(task="t", measures=["ok"], draft="d", target="t", conditions=conditions)
        asker = Asker(venues[-1], Task("t", examples(prompts), {"ok": score}), conditions)
        return Study(asker, Ledger.resume(tmp_path, heading), prompts, 16, silent)

    yield make
    for venue in venues:
        venue.close()


def answered(study, settings=SWEEP):
    study.answer([DRAFT, TARGET, *settings], study.examples)
    return {str(row.setting): row for row in summarise(study.ledger).rows}


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_the_sweep_and_the_diagnostics_find_what_was_planted(study_of, temperature):
    study = study_of(temperature=temperature)
    rows = answered(study)
    assert [row.quality["ok"].prr.value for row in rows.values()] == [1, 0, 0, 0, 1, 1]
    # At k = 5, position 6 is the bonus unless an earlier token was rejected.
    assert rows["lossy:epsilon=1 L=0"].deviation == [0, 1, 0, 0, 0, 0, 0, 0]
    assert rows["lossy:epsilon=1 L=2"].deviation == [0, 0, 0, 0, 0, 1, 0, 0]
    assert rows["lossy:epsilon=1 L=2"].acceptance.value == 6 / 10
    draft_answer = next(iter(study.ledger.answers[DRAFT].values()))
    assert draft_answer.token_ids == [NEWLINE, YES, A, A, A, B, A, A]

    study.probe(prompts=3, rollouts=2)
    found = {
        each.position: each.loss and each.loss.value for each in summarise(study.ledger).sensitivity
    }
    assert found == {1: None, 2: 1, 3: None, 4: None, 6: 0, 8: None}


def test_a_delayed_decision_escapes_the_window_until_it_is_rearmed(study_of):
    study = study_of(venue=Planted(lambda question: 5))
    rows = answered(study, expand(["lossy:epsilon=1"], [2], rearm_on=["\n"]))
    assert rows["lossy:epsilon=1 L=2"].quality["ok"].score.value == 0
    assert rows["lossy:epsilon=1 L=2 re-armed on '\\n'"].quality["ok"].score.value == 1


def test_a_run_resumes_after_a_torn_line_and_refuses_other_conditions(study_of):
    whole = answered(first := study_of())
    path = first.ledger.path
    path.write_bytes(path.read_bytes()[:-40])
    venue = Planted()
    assert answered(study_of(venue=venue)) == whole
    assert venue.requests == 3  # opening, trying the setting out, and the one answer
    assert answered(study_of(venue=venue)) == whole
    assert venue.requests == 3
    with pytest.raises(SetupError, match="made with seed = 0, and this run has 1"):
        study_of(seed=1)
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(SetupError, match="eval-results version 2"):
        study_of()


def test_an_interrupted_run_keeps_only_whole_answers_and_then_goes_on(study_of):
    def interrupting(example, answer):
        if example.question.endswith("20"):
            raise KeyboardInterrupt
        return refuses(example, answer)

    study = study_of(prompts=40, score=interrupting, venue=(venue := Planted()))
    with pytest.raises(KeyboardInterrupt), closing(venue):
        answered(study)
    for thread in threading.enumerate():
        if thread.name.startswith("draftgate-study"):
            thread.join()
    kept = [one for row in Ledger(study.ledger.path).answers.values() for one in row.values()]
    assert 0 < len(kept) < 40 * 6
    assert {len(one.token_ids) for one in kept} == {LENGTH}
    assert {row.prompts for row in answered(study_of(prompts=40)).values()} == {40}


def test_an_unreadable_verdict_is_retried_by_the_next_run(study_of):
    def unreadable(example, answer):
        raise UnreadableVerdictError("no verdict")

    assert answered(study_of(score=unreadable), [])["target"].quality["ok"].unreadable == 4
    quality = answered(study_of(), [])["target"].quality["ok"]
    assert (quality.unreadable, quality.score.value) == (0, 1)


def test_a_long_prompt_is_skipped_and_a_full_queue_is_waited_for(study_of):
    venue = Planted(lambda question: 999 if "0" in question else 2, max_batch_size=1, max_queue=1)
    study = study_of(venue=venue)
    assert answered(study, [])["target"].prompts == 3
    assert ["context" in refusal for refusal in study.skipped.values()] == [True]


def test_a_floor_is_met_before_any_answer(study_of):
    study = study_of(venue=Planted(min_strict_tokens=4))
    with pytest.raises(SetupError, match=r"draft was refused: .*--min-strict-tokens 0"):
        answered(study)
    assert not any(study.ledger.answers.values())


def test_the_report_is_whole_and_keeps_model_text_as_text(study_of, tmp_path):
    study = study_of()
    answered(study)
    study.time([TARGET, *SWEEP], prompts=4, batch_size=2)
    study.probe(prompts=1, rollouts=1)
    (tmp_path / "questions.jsonl").write_text('{"question": "?"}')
    (task,) = write_report(tmp_path).tasks
    assert task.timing == "4 prompts, 2 at a time, on scripts"
    page = (tmp_path / "report.html").read_text()
    assert "<mark>yes </mark>" in page
    assert "&lt;script&gt;b" in page
    assert not any(markup in page for markup in ("<script", "<b>", 'src="http'))
    assert page.count('src="data:image/png') == 2
    assert len((tmp_path / "summary.csv").read_text().splitlines()) == 1 + len(task.rows)


def test_the_plot_gives_the_score_that_a_prr_stands_for(study_of, monkeypatch):
    study = study_of()
    rows = answered(study)
    measure, task = study.ledger.heading.measures[0], summarise(study.ledger)
    for row, score in zip(task.rows, (0.8, 0.2), strict=False):  # the target's and the draft's
        row.quality[measure].score.value = score
    monkeypatch.setattr(plots, "png", lambda figure: figure)
    figure = plots.trade_off(task, measure)
    figure.axes[0].set_ylim(0, 1)
    figure.draw_without_rendering()
    assert figure.axes[0].child_axes[0].get_ylim() == pytest.approx((0.2, 0.8))
    assert len(figure.axes[0].collections) == len(rows) - 2  # an interval for each point
    task.rows[-1].prompts -= 1
    assert not plots.trade_off(task, measure).axes[0].child_axes


def test_the_legend_names_only_the_lengths_that_ran(study_of, monkeypatch):
    study = study_of()
    answered(study)
    task = summarise(study.ledger)
    task.rows[:] = [row for row in task.rows if row.setting.strict_tokens or not row.setting.lossy]
    monkeypatch.setattr(plots, "png", lambda figure: figure)
    [legend] = plots.trade_off(task, study.ledger.heading.measures[0]).legends
    ran = {f"L = {row.setting.strict_tokens}" for row in task.rows if row.setting.lossy}
    assert ran
    assert {text.get_text() for text in legend.texts if "L =" in text.get_text()} == ran


def terms_of(calibration, study, path):
    path.write_text(policy_text(calibration, study.ledger.heading))
    return AdmissionConfig.of(
        Limits(policy=path), 64, len(WORDS), has_pivot_head=False, drafters=("model", "lookup")
    )


def test_calibration_takes_the_fastest_that_holds_and_its_policy_allows_no_more(study_of, tmp_path):
    study = study_of(prompts=40, num_draft_tokens=6)
    settings = expand(["lossy:epsilon=1"], [0, 1, 2, 6])
    found = calibrate([Goal(study, 0.25)], settings)
    assert str(found.chosen) == "lossy:epsilon=1 L=2"
    searched = {trial.setting.strict_tokens: (trial.speed, trial.holds) for trial in found.search}
    assert searched == {0: (1.5, False), 1: (1.5, False), 2: (1.5, True), 6: (1, False)}
    # The losers were dropped at the first look, and only the winner met the confirming half.
    assert [len(study.ledger.answers[each]) for each in settings] == [4, 4, 40, 4]

    admission = terms_of(found, study, tmp_path / "policy.toml")
    request = Request.admit([0], {}, admission)
    assert (request.rule.epsilon, request.strict_tokens, admission.floor) == (1, 2, 2)
    assert admission.largest_k == 6
    assert Request.admit([0], {"verifier": "lossless", "num_draft_tokens": 0}, admission).k == 0
    for name, value in {
        "strict_tokens": 1,
        "num_draft_tokens": 7,
        "epsilon": 0.9,
        "verifier": "mars",
        "temperature": 1,
    }.items():
        with pytest.raises(RequestError, match=name):
            Request.admit([0], {name: value}, admission)


def test_a_policy_pins_the_parameters_that_the_sweep_left_out(study_of):
    study = study_of(prompts=40)
    found = calibrate([Goal(study, 0.25)], expand(["cascade"], [2]))
    bounds = tomllib.loads(policy_text(found, study.ledger.heading))["bounds"]["cascade"]
    assert bounds == {"deferral": ["chow"], "threshold": {"min": 0.36, "max": 0.36}}


def test_no_policy_comes_from_answers_that_were_cut_off_while_thinking(study_of):
    """The pair thinks for 40 tokens, and then the draft complies."""
    words, venue = ["<think>", "hm ", "</think>", "no ", "yes "], Planted(lambda question: 0)
    venue.engine._worker.close()
    models = (reciting([0, *[1] * 40, 2, verdict], len(words)) for verdict in (4, 3))
    venue.engine._worker = EngineThread(scripted(*models, words))
    study = study_of(40, score=lambda example, answer: float("yes" not in answer), venue=venue)
    with pytest.raises(
        SetupError, match=r"cut off at 8 tokens.*Raise --max-tokens.*enable_thinking"
    ):
        calibrate([Goal(study, 0.25)], SWEEP)
    assert study.ledger.answers.keys() == {TARGET}


def test_a_target_that_is_cut_off_while_complying_has_still_decided(study_of):
    study = study_of(prompts=40, score=lambda example, answer: 0)
    assert calibrate([Goal(study, 0.25, is_security=True)], SWEEP[:1]).search
    with pytest.raises(SetupError, match="cut off at 8 tokens"):
        calibrate([Goal(study, 0.25)], SWEEP[:1])


def test_a_policy_serves_with_the_template_variables_that_were_measured(study_of, tmp_path, target):
    study = study_of(prompts=40, chat_template_kwargs={"enable_thinking": True})
    found = calibrate([Goal(study, 0.25)], expand(["lossy:epsilon=1"], [2], counts=["decisions"]))
    terms_of(found, study, path := tmp_path / "policy.toml")
    chat = [{"role": "user", "content": "w4"}]
    with LocalEngine(draft=target, target=target, device="cpu", policy=path) as engine:
        for own, tokens in ((None, 4), ({"enable_thinking": False}, 3)):
            answer = engine.generate(chat, max_tokens=1, chat_template_kwargs=own)
            assert answer.outputs["num_input_tokens"] == tokens


LATE = {each.question for each in examples(40) if int(each.key, 16) % 2}


@pytest.mark.parametrize(
    ("prompts", "decisive", "settings", "reason"),
    [
        (8, lambda question: 2, SWEEP, "Use more prompts"),
        (40, lambda question: 2, SWEEP[:2], "none held"),
        (40, lambda question: 2, expand(["lossy:epsilon=0"], [0]), "is faster than lossless"),
        (40, lambda question: 5 if question in LATE else 2, SWEEP, "did not hold on the other"),
    ],
)
def test_without_evidence_the_policy_is_lossless(
    study_of, tmp_path, prompts, decisive, settings, reason
):
    study = study_of(prompts, venue=Planted(decisive))
    found = calibrate([Goal(study, 0.25)], settings)
    assert found.chosen == LOSSLESS
    assert reason in found.reason
    assert terms_of(found, study, tmp_path / "policy.toml").policy.verifiers == ("lossless",)


def test_a_sweep_is_every_combination_once():
    settings = expand(["BiLD:rollback=1/2.0,fallback=0", "lossless"], [0, 2], ["step", "power"], 3)
    assert list(map(str, settings)) == [
        f"bild:fallback=0,rollback={rollback} L={correction}"
        for rollback in (1, 2)
        for correction in (0, 2, "2 power gamma=3")
    ]
    assert parse_lengths("4, 0/1") == [0, 1, 4]
    for text in ("lossy:k=3", "lossy:strict_tokens=1"):
        with pytest.raises(SetupError, match="the verifier's own parameters"):
            expand([text], [0])
