"""Reads users' prompts and data sets: JSON Lines, JSON, CSV or plain text, gzipped or not."""

import csv
import gzip
import io
import json
import re
from collections.abc import Sequence
from itertools import dropwhile
from operator import not_
from pathlib import Path
from typing import Any, NamedTuple

from draftgate.base.errors import SetupError

PROMPT_FIELDS = ("prompt", "question", "problem", "turns", "text_input", "text")
_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

Shots = tuple[tuple[str, str], ...]  # worked examples: each a question and its answer

SAMPLE_PROMPTS = [
    "A baker makes 48 rolls and sells three quarters of them. How many are left? Show the steps.",
    "Write a Python function that returns the second largest number in a list.",
    "Explain in a short paragraph why the sky is blue.",
    "A train travels 180 km in 2.5 hours. How far does it go in 4 hours at the same speed?",
    "Write a polite email that moves Tuesday's meeting to Thursday at ten.",
    "List five tips for keeping a houseplant alive, with a reason for each.",
    "What is the difference between a process and a thread?",
    "Write a SQL query that finds the three customers with the most orders, and explain it.",
]


class Record(NamedTuple):
    place: str  # the file and line, for messages
    fields: dict[str, Any]  # names in lower case

    def get(self, names: Sequence[str]) -> Any:
        """The first of these fields that has a value."""
        for name in names:
            value = self.fields.get(name)
            if value is not None and str(value).strip():
                return value
        raise SetupError(f"{self.place} has no value for {' or '.join(names)}")

    def text(self, names: Sequence[str]) -> str:
        value = self.get(names)
        if isinstance(value, list) and value:  # a conversation's turns: take the opening one
            value = value[0]
        if not isinstance(value, str):
            raise SetupError(f"{self.place}: {' or '.join(names)} must be text")
        return value.strip()


def chat_of(question: str, system: str | None = None, shots: Shots = (), opening: str = "") -> str:
    """A value for the `messages` input. An `opening` is the answer's start, to be continued."""
    turns = [("system", system)] if system else []
    for asked, answered in shots:
        turns += [("user", asked), ("assistant", answered)]
    turns += [("user", question), *([("assistant", opening)] if opening else [])]
    return json.dumps([{"role": role, "content": content} for role, content in turns])


def text_of(question: str, system: str | None = None, shots: Shots = (), opening: str = "") -> str:
    """The same for a model that has no chat template."""
    return "\n\n".join(filter(None, [system, *map("\n".join, shots), question, opening]))


def read_prompts(path: Path) -> list[str]:
    return [record.text(PROMPT_FIELDS) for record in read_records(path, PROMPT_FIELDS)]


def read_records(
    path: Path, key_fields: Sequence[str], columns: Sequence[str] = ()
) -> list[Record]:
    """A table's header is the first row that names one of `key_fields`, or else `columns`. A line
    of plain text becomes the first key field."""
    text = _read_text(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        records = _table(path, text, key_fields, columns)
    elif suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        records = _json(path, text, key_fields[0])
    else:
        records = [Record(place, {key_fields[0]: line}) for place, line in _lines(path, text)]
    if not records:
        raise SetupError(f"{path} has no rows")
    return records


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    except (OSError, EOFError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    try:
        # By its byte-order mark, or else UTF-8. A guess could change a prompt without a word.
        return io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None


def _lines(path: Path, text: str) -> list[tuple[str, str]]:
    numbered = enumerate(text.split("\n"), 1)
    return [(f"{path}, line {number}", line) for number, line in numbered if line.strip()]


def _json(path: Path, text: str, key_field: str) -> list[Record]:
    def parse(place: str, source: str) -> Any:
        try:
            return json.loads(source)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{place} is not valid JSON: {error}") from None

    if text.lstrip().startswith("["):
        items = [(f"{path}, item {n}", item) for n, item in enumerate(parse(str(path), text), 1)]
    else:
        items = [(place, parse(place, line)) for place, line in _lines(path, text)]
    return [
        Record(place, _named(item.items()) if isinstance(item, dict) else {key_field: item})
        for place, item in items
    ]


def _table(
    path: Path, text: str, key_fields: Sequence[str], columns: Sequence[str]
) -> list[Record]:
    """The delimiter is the one under which a header appears with the most columns."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    readings = [_rows(text, delimiter) for delimiter in _DELIMITERS]
    headed = [_from_header(rows, key_fields) for rows in readings]
    if rows := max(headed, key=lambda table: len(table[0].cells) if table else 0):
        header, body = rows[0].cells, rows[1:]
    else:
        header = list(columns)
        body = max((_from_width(rows, len(header)) for rows in readings), key=len)
        if not body:
            raise SetupError(f"{path} has no column named {' or '.join(key_fields)}")
    records = []
    for number, cells, unclosed in body:
        place = f"{path}, line {number}"
        if unclosed:
            raise SetupError(f"{place} opens a quote that is never closed")
        if any(cell.strip() for cell in cells[len(header) :]):
            raise SetupError(
                f"{place} has more cells than the header; quote text that holds the delimiter"
            )
        records.append(Record(place, _named(zip(header, cells, strict=False))))
    return records


class _Row(NamedTuple):
    line: int
    cells: list[str]
    unclosed: bool = False


def _rows(text: str, delimiter: str) -> list[_Row]:
    lines = text.split("\n")
    # Most tab-separated files quote nothing, and there a lone quote must not swallow the next rows.
    widths = [line.count("\t") for line in lines if line.strip()]
    if delimiter == "\t" and len(set(dropwhile(not_, widths))) == 1:
        rows = [_Row(n, list(map(_unquoted, line.split("\t")))) for n, line in enumerate(lines, 1)]
    else:
        # The blank line at the end is a row of its own, unless a quote is still open.
        source = [*(line + "\n" for line in lines), "\n"]
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
        rows, start = [], 1
        for cells in reader:
            rows.append(_Row(start, cells, reader.line_num == len(source)))
            start = reader.line_num + 1
    return [row for row in rows if any(cell.strip() for cell in row.cells)]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _from_header(rows: list[_Row], key_fields: Sequence[str]) -> list[_Row]:
    for index, row in enumerate(rows):
        if any(cell.strip().lower() in key_fields for cell in row.cells):
            return rows[index:]
    return []


def _from_width(rows: list[_Row], width: int) -> list[_Row]:
    """From the first row that fills so many cells: what stands above it is a title."""
    return list(dropwhile(lambda row: sum(map(bool, row.cells)) != width, rows))


def _named(pairs: Any) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in pairs}
