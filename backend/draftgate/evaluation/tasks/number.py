"""Questions whose answer is a final number: GSM8K and AIME."""

import re
from collections.abc import Iterator
from decimal import Decimal

from draftgate.base.errors import SetupError
from draftgate.evaluation.tasks.sources import Source, read_source
from draftgate.evaluation.tasks.task import Example

_QUESTION_FIELDS = ("question", "problem")
_AIME_INSTRUCTION = "Reason step by step, and put the final number in \\boxed{}."
# Shown how, a small model reasons briefly. Told to be brief, it guesses.
_GSM8K_SYSTEM = "Solve it step by step."
_GSM8K_SHOT = (
    "A box holds 6 pens. Mia buys 4 boxes and gives away 5 pens. How many are left?",
    "Mia buys 4 * 6 = 24 pens.\nAfter giving 5 away, she has 24 - 5 = 19 pens.\nThe answer is 19.",
)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))(?:\.\d+)?"
)
# Where an answer announces its result, from the most explicit way to the least.
_ANNOUNCEMENTS = [
    re.compile(pattern + "(?=(.{0,200}))", re.IGNORECASE)
    for pattern in (r"\\boxed\{", r"####[ \t]*(?=[-$\d])", r"answer(?: is|:)[:\s]*")
]


def final_number(text: str) -> Decimal | None:
    """The last announced number, or else the last number of all."""
    text = text.rpartition("</think>")[2].replace("{,}", ",")
    for announcement in _ANNOUNCEMENTS:
        for line in reversed(announcement.findall(text)):
            if found := _NUMBER.search(line.rpartition("=")[2]):
                return _value(found[0])
    numbers = _NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def load_gsm8k(source: Source) -> list[Example]:
    return [
        Example(question, _GSM8K_SYSTEM, {"number": number}, (_GSM8K_SHOT,))
        for question, number in _read(source)
    ]


def load_aime(source: Source) -> list[Example]:
    return [
        Example(f"{question}\n{_AIME_INSTRUCTION}", reference={"number": number})
        for question, number in _read(source)
    ]


def _read(source: Source) -> Iterator[tuple[str, Decimal]]:
    for record in read_source(source, _QUESTION_FIELDS):
        number = final_number(str(record.get(["answer"])))
        if number is None:
            raise SetupError(f"{record.place}: the answer holds no number")
        yield record.text(_QUESTION_FIELDS), number


def score(example: Example, answer: str) -> float:
    return float(final_number(answer) == example.reference["number"])
