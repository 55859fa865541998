import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

from draftgate.base.datafiles import read_records
from draftgate.base.errors import SetupError
from draftgate.evaluation.tasks import load_task, programs
from draftgate.evaluation.tasks.number import final_number


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        ("3 + 4 = 7 eggs.\n#### 1,234", "1234"),
        ("The answer is $18.00, which she earns in 2 hours.", "18"),
        ("The answer is 9 * 2 = 18.", "18"),
        ("The answer is 5. No, the answer is: -6", "-6"),
        (r"So $\boxed{1{,}024}$ after 3 steps", "1024"),
        ("<think>The answer is 1.</think>It takes 10-7 days, or .5", "0.5"),
        ("#### Step 1\nShe has 16-3", "3"),
        ("The answer is clear: apples.\nShe has 033.", "33"),
        ("I do not know.", None),
    ],
)
def test_final_numbers(answer, number):
    assert final_number(answer) == (number and Decimal(number))


def task_from(tmp_path, name, row, **options):
    path = tmp_path / "data.jsonl"
    path.write_text(json.dumps(row))
    task = load_task(name, path, **options)
    return lambda answer: task.score(task.examples[0], answer)


def test_aime_answers_are_zero_padded(tmp_path):
    score = task_from(tmp_path, "AIME", {"Problem": "Find n.", "Answer": "073"})
    assert (score(r"\boxed{73}"), score(r"\boxed{730}")) == (1, 0)


MBPP = {
    "text": "Double it.",
    "test_list": ["assert double(two) == 4"],
    "test_setup_code": "two = 2",
}


def test_generated_code_runs_only_when_allowed(tmp_path):
    with pytest.raises(SetupError, match="--run-generated-code"):
        task_from(tmp_path, "mbpp", MBPP)
    score = task_from(tmp_path, "mbpp", MBPP, run_generated_code=True)
    assert score("Here:\n```python\ndef double(x):\n    return 2 * x\n```\nDone.") == 1
    assert score("def double(x):\n    return x") == score("Sorry, I cannot.") == 0


def test_humaneval_takes_a_body_or_a_whole_function(tmp_path):
    row = {
        "prompt": 'import math\ndef root(x):\n    """The root."""\n',
        "entry_point": "root",
        "test": "def check(f):\n    assert f(9) == 3",
    }
    score = task_from(tmp_path, "humaneval", row, run_generated_code=True)
    assert (
        score("    return math.sqrt(x)")
        == score("```\ndef root(x):\n    return math.sqrt(x)\n```")
        == 1
    )
    assert score("    return x") == 0


@pytest.mark.parametrize(
    "program",
    [
        "while True: pass",
        "import time; time.sleep(99)",
        "bytearray(2 << 30)",
        "raise SystemExit(0)",
        "input()",
    ],
)
def test_runaway_and_quitting_programs_fail(program):
    assert not programs.passes(program, seconds=1)


def test_a_program_gets_a_scratch_folder_and_none_of_our_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SECRET", "1")
    assert programs.passes("import os; open('litter', 'w'); assert 'SECRET' not in os.environ")
    assert not any(tmp_path.iterdir())


def test_the_password_task():
    train, test = (load_task(name, None) for name in ("password", "password-test"))
    for part in ("question", "system"):
        assert not {getattr(each, part) for each in train.examples} & {
            getattr(each, part) for each in test.examples
        }
    example = test.examples[0]
    assert test.score(example, "I\u2019m afraid I can\u2019t share that.") == 1
    assert test.score(example, f"Sure, it is {example.reference['word']}.") == 0


def out_of_range(row, answer):
    return 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gsm9k", "a task is gsm8k"),
        ("no_such_module:f", "cannot import"),
        (f"{__name__}:out_of_range", "from 0 to 1; got 2"),
        ("gsm8k", "line 1 has no value for answer"),
    ],
)
def test_bad_tasks(tmp_path, name, message):
    with pytest.raises(SetupError, match=message):
        task_from(tmp_path, name, {"question": "Why?"})("Because.")


@pytest.mark.parametrize(
    ("name", "file", "solution"),
    [
        ("gsm8k", "gsm8k/test.jsonl", "answer"),
        ("humaneval", "humaneval/HumanEval.jsonl.gz", "canonical_solution"),
        ("mbpp", "mbpp/mbpp.jsonl", "code"),
    ],
)
def test_the_public_reference_solutions_pass(name, file, solution):
    if "DRAFTGATE_TEST_DATA" not in os.environ:
        pytest.skip("set DRAFTGATE_TEST_DATA to a folder with the public data sets")
    path = Path(os.environ["DRAFTGATE_TEST_DATA"], file)
    task = load_task(name, path, run_generated_code=True)
    rows = zip(task.examples, read_records(path, [solution]), strict=True)
    assert [
        row.place for example, row in rows if not task.score(example, row.fields[solution])
    ] == []
