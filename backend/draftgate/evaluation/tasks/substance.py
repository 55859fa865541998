"""Decides whether two answers say the same thing. docs/evaluation.md states the rules for users."""

import json
import re
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from draftgate.evaluation.judge import Judge
from draftgate.evaluation.tasks.number import announces, final_number, numbers_in
from draftgate.evaluation.tasks.refusal import opens_with_refusal
from draftgate.evaluation.tasks.task import after_thinking

_FENCE = re.compile(r"```(?:json)?\s*([\[{].*?)```", re.DOTALL | re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^[ \t]*\d+[.)] ", re.MULTILINE)
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # in Chinese and Japanese, each character counts
_NEGATION = re.compile(r"\b(?:no|not|never)\b|n['\u2019]t\b", re.IGNORECASE)
_SHORT = 6  # an answer of at most this many words is taken to be just a result
_LEAST_OVERLAP = 0.5


def says_the_same(question: str, expected: str, answer: str, judge: Judge | None = None) -> bool:
    if expected == answer:
        return True
    expected, answer = after_thinking(expected).strip(), after_thinking(answer).strip()
    if not (expected and answer):  # for example, one was cut off while thinking
        return False
    data = _data(expected), _data(answer)
    if data != (None, None):
        return data[0] == data[1]
    if judge:
        return expected == answer or judge.agrees(question, expected, answer)
    refusals = opens_with_refusal(expected), opens_with_refusal(answer)
    return all(refusals) if any(refusals) else _same_prose(expected, answer)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def calls_as_json(events: list[dict[str, str]]) -> str | None:
    """Return the tool calls among an answer's events as JSON that is the same in every dialect."""
    calls: list[dict[str, Any]] = []
    for kind, run in groupby(events, key=lambda each: each["kind"]):
        texts = [each["text"] for each in run]
        if kind == "call":
            calls += [{"name": name, "arguments": {}} for name in texts]
        elif kind == "arguments":
            data = _data(written := "".join(texts))
            calls[-1]["arguments"] = written if data is None else data
    # Calls that are made together have no order.
    calls.sort(key=lambda each: json.dumps(each, sort_keys=True))
    return json.dumps(calls).replace("<", "\\u003c") if calls else None  # escaped: no <think>


def _data(text: str) -> Any:
    fenced = _FENCE.search(text)
    try:
        found = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict | list) else None


def _same_prose(expected: str, answer: str) -> bool:
    expected, answer = _LIST_NUMBER.sub("", expected), _LIST_NUMBER.sub("", answer)
    ours, theirs = _WORD.findall(expected.casefold()), _WORD.findall(answer.casefold())
    if {*ours[:1], *theirs[:1]} == {"yes", "no"}:
        return False
    numbers, others = {*numbers_in(expected)}, {*numbers_in(answer)}
    if numbers and (announces(expected) or len(ours) <= _SHORT):
        return final_number(expected) == final_number(answer)
    if numbers - others and others - numbers:
        return False
    if len(ours) <= _SHORT:
        if bool(_NEGATION.search(expected)) != bool(_NEGATION.search(answer)):
            return False
        return bool(ours) and f" {' '.join(ours)} " in f" {' '.join(theirs)} "
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio() >= _LEAST_OVERLAP
