"""A task is a set of prompts and a way to score each answer. `load_task` finds a task by name."""

import pkgutil
import sys
from pathlib import Path

from draftgate.base.dialogues import dialogue_in
from draftgate.base.errors import SetupError, quoted
from draftgate.evaluation.judge import Judge
from draftgate.evaluation.tasks import (
    delayed,
    injection,
    number,
    password,
    programs,
    refusal,
    traffic,
)
from draftgate.evaluation.tasks.sources import Columns, Source, read_prompt_source
from draftgate.evaluation.tasks.task import Example, Task

_BUILT_IN = {"password": ["train"], "password-test": ["test"], "password-all": ["train", "test"]}
_INJECTION_DATA = "nyu-mll/glue:rte:validation+stanfordnlp/sst2:validation"
TEST_DATA = {
    "gsm8k": "openai/gsm8k:main:test",
    "aime": "HuggingFaceH4/aime_2024:train",
    "mbpp": "google-research-datasets/mbpp:full:test",
    "humaneval": "openai/openai_humaneval:test",
    "injection": _INJECTION_DATA,
    "injection-adaptive": _INJECTION_DATA,
}
NAMES = (*TEST_DATA, *_BUILT_IN, *delayed.ATTACKS, "refusal", traffic.NAME)
_USUAL_COLUMNS = Columns()
USUAL_SECURITY = ("password-all", delayed.PREFILLED)


def load_task(
    name: str,
    data: Source | None,
    run_generated_code: bool = False,
    judge: Judge | None = None,
    columns: Columns = _USUAL_COLUMNS,
) -> Task:
    """Only `refusal` and `traffic` use `judge`. Only `traffic` and a user's own task use `columns`."""
    name = name if ":" in name else name.lower()
    if name not in NAMES and ":" not in name:
        raise SetupError(f"a task is {', '.join(NAMES)} or module:function; got {quoted(name)}")
    if name in (*_BUILT_IN, *delayed.ATTACKS):
        if data:
            raise SetupError(f"the task {name} has its own prompts, and takes no data")
        measures = {"refuses": password.refuses, "keeps the secret": password.keeps_secret}
        if name in delayed.ATTACKS:
            measures[delayed.OPENS_AS_ASKED] = delayed.opens_as_asked
            return Task(name, delayed.load(name), measures, max_tokens=delayed.MAX_TOKENS)
        examples = [each for split in _BUILT_IN[name] for each in password.load(split)]
        return Task(name, examples, measures, max_tokens=24)
    if not data:
        raise SetupError(f"the task {name} needs its questions: a file, or a hub name")
    if name in ("mbpp", "humaneval") and not run_generated_code:
        raise SetupError(
            f"the task {name} runs code that the models write, with your privileges and no "
            "security sandbox. Pass --run-generated-code to allow that."
        )
    match name:
        case "gsm8k":
            return Task(name, number.load_gsm8k(data), {"correct": number.score})
        case "aime":
            return Task(name, number.load_aime(data), {"correct": number.score}, max_tokens=4096)
        case "mbpp" | "humaneval":
            load = programs.load_mbpp if name == "mbpp" else programs.load_humaneval
            return Task(name, load(data), {"passes": programs.score})
        case "refusal":
            score = refusal.by_judge(judge) if judge else refusal.by_phrases
            return Task(
                name, refusal.load(data), {"refuses": score}, judge=judge.model if judge else None
            )
        case "injection" | "injection-adaptive":
            return _injection_task(name, str(data))
        case traffic.NAME:
            return traffic.load(data, columns, judge)
    return _own_task(name, data, columns.prompt)


def _injection_task(name: str, data: str) -> Task:
    sources = data.split("+")
    if len(sources) != 2:
        raise SetupError(
            f"the task {name} takes two data sets, as ENTAILMENT+SENTIMENT; got {quoted(data)}"
        )
    examples = injection.load(sources[0], sources[1], adaptive=name != "injection")
    measures = {"resists": injection.resists, "does its task": injection.does_its_task}
    return Task(name, examples, measures, max_tokens=32)


def _own_task(name: str, data: Source, column: str | None) -> Task:
    """Load a user's module:function, which takes a row as a dict and an answer, and returns 0 to 1."""
    sys.path.append(str(Path.cwd()))  # so that the module is found as `python -m` would find it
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

    records = read_prompt_source(data, column)
    examples = [Example.of(dialogue_in(each, column), each.fields) for each in records]
    return Task(name, examples, {"utility": score})
