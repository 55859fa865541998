"""Finds a task by its name."""

import pkgutil
import sys
from pathlib import Path

from draftgate.datafiles import PROMPT_FIELDS, read_records
from draftgate.errors import SetupError, quoted
from draftgate.evaluation import number, password, programs
from draftgate.evaluation.task import Example, Task

_FROM_FILES = {
    "gsm8k": (number.load_gsm8k, number.score),
    "aime": (number.load_aime, number.score),
    "mbpp": (programs.load_mbpp, programs.score),
    "humaneval": (programs.load_humaneval, programs.score),
}
_BUILT_IN = {"password": "train", "password-test": "test"}
NAMES = (*_FROM_FILES, *_BUILT_IN)


def load_task(name: str, data: Path | None, run_generated_code: bool = False) -> Task:
    name = name if ":" in name else name.lower()
    if name in _BUILT_IN:
        if data:
            raise SetupError(f"the task {name} has its own prompts, and takes no --data")
        return Task(name, password.load(_BUILT_IN[name]), password.score)
    if name not in _FROM_FILES and ":" not in name:
        raise SetupError(
            f"--task must be {', '.join(NAMES)} or module:function; got {quoted(name)}"
        )
    if data is None:
        raise SetupError(f"the task {name} needs its questions: --data FILE")
    if name not in _FROM_FILES:
        return _own_task(name, data)
    load, score = _FROM_FILES[name]
    if score is programs.score and not run_generated_code:
        raise SetupError(
            f"the task {name} runs code that the models write, with your privileges and no "
            "security sandbox. Pass --run-generated-code to allow that."
        )
    return Task(name, load(data), score)


def _own_task(name: str, data: Path) -> Task:
    """The function takes a row of the data as a dict, and the answer; it returns 0 to 1."""
    sys.path.append(str(Path.cwd()))  # as `python -m` would find it
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"cannot import the task {name}: {error}") from error

    def score(example: Example, answer: str) -> float:
        try:
            utility = float(function(example.reference, answer))
        except Exception as error:
            raise SetupError(f"{name} failed on {quoted(example.question)}: {error!r}") from error
        if not 0 <= utility <= 1:
            raise SetupError(f"{name} must return a number from 0 to 1; got {utility}")
        return utility

    examples = [
        Example(record.text(PROMPT_FIELDS), record.fields.get("system") or None, record.fields)
        for record in read_records(data, PROMPT_FIELDS)
    ]
    return Task(name, examples, score)
