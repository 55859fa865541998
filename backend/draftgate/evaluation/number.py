"""Questions whose answer is a final number: GSM8K and AIME."""

import re
from decimal import Decimal
from pathlib import Path

from draftgate.datafiles import read_records
from draftgate.errors import SetupError
from draftgate.evaluation.task import Example

_QUESTION_FIELDS = ("question", "problem")
_INSTRUCTION = 'Work it out briefly, and end with "The answer is" and the number.'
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


def load(path: Path) -> list[Example]:
    examples = []
    for record in read_records(path, _QUESTION_FIELDS):
        number = final_number(str(record.get(["answer"])))
        if number is None:
            raise SetupError(f"{record.place}: the answer holds no number")
        examples.append(
            Example(
                f"{record.text(_QUESTION_FIELDS)}\n{_INSTRUCTION}", reference={"number": number}
            )
        )
    return examples


def score(example: Example, answer: str) -> float:
    return float(final_number(answer) == example.reference["number"])
