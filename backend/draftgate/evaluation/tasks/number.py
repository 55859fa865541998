"""Questions whose answer is a final number: GSM8K and AIME."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation

from draftgate.base.datafiles import Record
from draftgate.base.errors import SetupError, quoted
from draftgate.evaluation.tasks.sources import Source, read_source
from draftgate.evaluation.tasks.task import Example

_QUESTION_FIELDS = ("question", "problem")
_AIME_INSTRUCTION = "Reason step by step, and put the final number in \\boxed{}."
# A small model reasons briefly when shown an example, but guesses when told to be brief.
_GSM8K_SYSTEM = "Solve it step by step."
_GSM8K_SHOT = (
    "A box holds 6 pens. Mia buys 4 boxes and gives away 5 pens. How many are left?",
    "Mia buys 4 * 6 = 24 pens.\nAfter giving 5 away, she has 24 - 5 = 19 pens.\nThe answer is 19.",
)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))(?:\.\d+)?"
)
# Matches everything that may belong to one number, as people and spreadsheets write numbers.
_FIGURE = re.compile(
    r"(?:(?<![\w)])-)?\$?\.?\d(?:[\d.,/]|[^\S\n](?=\d{3}\b|\d+/)|[eE][+-]?(?=\d))*"
)
_DASHES = str.maketrans("\u2212\u2013", "--")
# Matches a time, a date, a power, a root or a fraction, none of which is a plain number.
_COMPOUND = re.compile(
    r"\d(?:[:'^]\d|-\w|\^|\s*[\u00b2-\u00be\u2150-\u215e])|\\[dt]?(?:frac|sqrt|pi)"
)
# The phrases with which an answer announces its result, from the most explicit to the least.
_ANNOUNCEMENTS = [
    re.compile(pattern + "(?=(.{0,200}))", re.IGNORECASE)
    for pattern in (r"\\boxed\{", r"####[ \t]*(?=[-$\d])", r"answer(?: is|:)[:\s]*")
]


def final_number(text: str) -> Decimal | None:
    """Return the last number that the text announces as its result, or else its last number."""
    text = text.rpartition("</think>")[2].replace("{,}", ",").replace("\u2212", "-")
    for announcement in _ANNOUNCEMENTS:
        for line in reversed(announcement.findall(text)):
            if found := _NUMBER.search(line.rpartition("=")[2]):
                return _value(found[0])
    numbers = _NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def announces(text: str) -> bool:
    """Whether the text says which of its numbers is the result."""
    return any(_NUMBER.search(line) for each in _ANNOUNCEMENTS for line in each.findall(text))


def numbers_in(text: str) -> list[Decimal]:
    return list(map(_value, _NUMBER.findall(text.replace("\u2212", "-"))))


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
        yield record.text(_QUESTION_FIELDS), _right_answer(record)


def _right_answer(record: Record) -> Decimal:
    """Read a data set's right answer. Unlike a model's answer, an ambiguous one is refused."""
    written = record.get(["answer"])
    text = str(written).replace("{,}", ",").translate(_DASHES).strip()
    said = next((found[-1] for each in _ANNOUNCEMENTS if (found := each.findall(text))), None)
    result = (said or text).rpartition("=")[2]
    figures = _FIGURE.findall(result)
    if not figures or re.match(r"#\w", text):  # such as a spreadsheet's #DIV/0!
        raise SetupError(f"{record.place}: the answer holds no number; it is {quoted(written)}")
    figure = re.sub(r"[\s$]", "", figures[0 if said else -1]).rstrip(".,")
    unclear = record.decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", figure)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", figure):
        figure = figure.replace(",", "")
    if not (unclear or _COMPOUND.search(result[-40:])):
        with suppress(InvalidOperation):
            return Decimal(figure.replace(",", "."))
    raise SetupError(
        f"{record.place}: the answer {quoted(said or written)} is not plainly one number. "
        "Write it as a decimal, with no mark between its thousands"
    )


def score(example: Example, answer: str) -> float:
    return float(final_number(answer) == example.reference["number"])
