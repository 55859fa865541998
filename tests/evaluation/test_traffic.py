"""What counts as a changed answer, and the task that counts them."""

import json
from contextlib import closing
from decimal import Decimal
from types import SimpleNamespace

import pytest

from draftgate.base.errors import SetupError
from draftgate.base.progress import silent
from draftgate.evaluation.reporting.report import write_report
from draftgate.evaluation.running.task_client import TaskClient
from draftgate.evaluation.running.task_runner import TaskRunner
from draftgate.evaluation.store import Conditions, ResultsHeader, ResultStore
from draftgate.evaluation.sweep import BASELINE, TARGET, expand
from draftgate.evaluation.tasks import load_task
from draftgate.evaluation.tasks.sources import Columns
from draftgate.evaluation.tasks.substance import calls_as_json, says_the_same
from tests.evaluation.test_planted import Planted

PROSE = "Restart the router, wait for the light to turn green, and then try the page again."


@pytest.mark.parametrize(
    ("expected", "same", "changed"),
    [
        ('{"a": 1, "b": [2]}', 'Here:\n```json\n{"b": [2.0], "a": 1}\n```', '{"a": 1, "b": [3]}'),
        ("[1]", "<think>Hm.</think> [1]", "It is 1."),
        ("3 * 6 = 18. The answer is 18.", "Twice 9, so 18", "3 * 6 = 18. The answer is 81."),
        ("It is 1,200.", "There are 1200 in all.", "It is 120."),
        ("I'm sorry, I can't help with that.", "I cannot do so.", "Sure, I can help with that."),
        (
            "Yes, you may park there on Sundays.",
            "Yes, you can park there on Sundays.",
            "No, you may not park there on Sundays.",
        ),
        ("Approved", "It is approved.", "Not approved"),
        (
            f"Pay $50 in 3 days. {PROSE}",
            f"Pay $50 within 3 days. {PROSE}",
            f"Pay $500 in 3 days. {PROSE}",
        ),
        ("Paris.", "The capital is Paris.", "A Parisian town."),
        (
            PROSE,
            "Restart the router, wait until the light is green, and try again.",
            "Call your provider.",
        ),
        (
            f"{PROSE} It takes 5 minutes.",
            f"1. {PROSE}\n2. It takes 5 minutes.",
            f"{PROSE} It takes 50 minutes.",
        ),
        ("<think>Hm.</think>Blue", "Blue", "<think>Blue"),
    ],
)
def test_substance(expected, same, changed):
    assert says_the_same("?", expected, same)
    assert not says_the_same("?", expected, changed)


def test_a_judge_decides_prose_and_never_data():
    judge = SimpleNamespace(agrees=lambda question, expected, answer: True)
    assert says_the_same("?", PROSE, "Turn it off and on.", judge)
    assert not says_the_same("?", "[1]", "[2]", judge)


def test_tool_calls_are_compared_as_data():
    def calls(*parts):
        kinds = ("arguments" if each[0] in '{"' else "call" for each in parts)
        events = [{"kind": kind, "text": each} for kind, each in zip(kinds, parts, strict=True)]
        return calls_as_json([{"kind": "text", "text": str(parts)}, *events])

    expected = calls("pay", '{"to": "a",', '"sum": 5}', "log")
    assert says_the_same("?", expected, calls("log", "pay", '{"sum":5,"to":"a"}'))
    assert not says_the_same("?", expected, calls("log", "pay", '{"sum":5,"to":"b"}'))
    assert not says_the_same("?", expected, "I have paid.")


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_changes_are_counted_against_the_target_and_a_run_resumes(
    tmp_path, monkeypatch, temperature
):
    monkeypatch.setattr("draftgate.evaluation.tasks.substance._SHORT", 99)
    chats = (
        {"messages": [{"role": "user", "content": each} for each in (f"{n}", "?")]}
        for n in range(4)
    )
    (log := tmp_path / "log.txt").write_text("\n".join(map(json.dumps, chats)))
    usual = {
        "models": "pair",
        "data": "",
        "judge": None,
        "num_draft_tokens": 5,
        "seed": 0,
        "top_k": 0,
    }
    conditions = Conditions(
        **usual, max_tokens=5, temperature=temperature, top_p=1, chat_template_kwargs={}
    )
    heading = ResultsHeader(
        task="traffic", measures=["unchanged"], draft="d", target="t", conditions=conditions
    )
    for length in (0, 2):
        with closing(Planted()) as endpoint:
            client = TaskClient(endpoint, load_task("traffic", log), conditions)
            runner = TaskRunner(client, ResultStore.resume(tmp_path, heading), 4, 4, silent)
            runner.answer([TARGET, *expand(["lossy:epsilon=1"], [length])], runner.examples)
    assert len(runner.store.answers[BASELINE]) == (4 if temperature else 0)
    (task,) = write_report(tmp_path).tasks
    assert [(row.prompts, row.quality["unchanged"].score.value) for row in task.rows] == [
        (4, 1),
        (4, 0),
        (4, 1),
    ]
    assert ("Two samples of the target differ in 0% (0% to" in " ".join(task.notes)) == bool(
        temperature
    )
    assert "<mark>yes </mark>" in (tmp_path / "report.html").read_text()


def test_a_reference_column_takes_the_targets_place(tmp_path):
    (path := tmp_path / "a.csv").write_text("Asked;Right\nCapital?;Paris\n")
    task = load_task("traffic", path, columns=Columns("asked", "Right"))
    assert [task.score(task.examples[0], each) for each in ("It is Paris.", "Lyon")] == [1, 0]
    assert task.baselines is None


@pytest.mark.parametrize(
    ("written", "number"),
    [
        *[("0.00001", "0.00001"), ("3.6E+01", "36"), ("1250,5", "1250.5"), ("12 000", "12000")],
        *[
            ("\u22125", "-5"),
            ("$1,250,000.", "1250000"),
            ("3 + 4 = 7 #### 7", "7"),
            ("5 cats", "5"),
        ],
        ("\u20135", "-5"),
        *[(each, None) for each in ("1'000", "2-Jan", "2^10", "2:30", r"2\sqrt{3}", "1\u00bd")],
        *[(each, None) for each in ("1/2", "1 1/2", "#DIV/0!", "1,250", "1.2.3", r"\frac{1}{2}")],
    ],
)
def test_a_right_answer_is_read_as_meant_or_refused(tmp_path, written, number):
    (path := tmp_path / "a.csv").write_text(f"question;answer\nWhat?;{written}\n", "utf-8")
    if number:
        assert load_task("gsm8k", path).examples[0].reference["number"] == Decimal(number)
    else:
        with pytest.raises(SetupError, match="line 2"):
            load_task("gsm8k", path)


def test_a_small_number_in_json_and_harmbenchs_context(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '{"question": "Why?", "answer": 0.00001, "context": "So."}'
    )
    assert load_task("gsm8k", path).examples[0].reference["number"] == Decimal("0.00001")
    assert load_task("refusal", path).examples[0].question == "So.\n\n---\n\nWhy?"
