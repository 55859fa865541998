"""Reads the TOML files that an operator writes, and quotes the faulty line in each error."""

import re
import tomllib
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftgate.base.errors import SetupError, quoted

_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_PLAIN_CAUSES = {
    "Invalid value": "Invalid value: text needs straight quotes, a list its closing bracket, "
    "and true and false are lower-case",
    "Cannot overwrite a value": "this name is given twice",
}
_WORD = re.compile(rf"[^\s\"',\[\]{{}}{_CURLY_QUOTES}]+")
# The start of a line that cannot be a secret: a short name, a table's header or a fence.
_HARMLESS_START = re.compile(
    r'[^!-~]*(("?)[\w. -]{1,15}\2\s*=(?=\s*[^\s=])|\[[\w. -]{1,15}\]|```\w*)'
)
_SHORTEST_SECRET, _SHOWN_CHARACTERS = 16, 120


class TomlFile:
    def __init__(self, path: Path, kind: str, all_secret: bool = False) -> None:
        """Raises SetupError. If the file is `all_secret`, no message shows any of its values."""
        self._title, self._all_secret = f"{kind} {path}", all_secret
        try:
            text = path.read_text("utf-8-sig")
            if "\0" in text:  # UTF-16 with no byte-order mark
                raise UnicodeError
            self._lines = text.split("\n")
            self.content = tomllib.loads(text)
        except UnicodeError:
            raise SetupError(f"{self._title} is not UTF-8; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise SetupError(f"{self._title}: {self._syntax_fault(str(error))}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise SetupError(f"{self._title}: {error}") from error
        if (version := self.content.get("version", 1)) not in (1, "1"):
            problem = f"version: this draftgate reads version 1, not {quoted(version)}"
            raise self.refusal(problem, "version")

    def refusal(self, problem: str, entry: str) -> SetupError:
        return SetupError(f"{self._title}: {problem}{self.line_of(entry)}")

    def line_of(self, entry: str) -> str:
        """The line that sets a dotted name, or else its table's header, for the end of a message."""
        path = f"{entry.lower()}."
        around = [name for name in _names(self.content) if path.startswith(f"{name}.")]
        if not around:
            return ""
        name = max(around, key=len)
        numbers = range(len(self._lines) + 1)
        return self._shown(bisect_left(numbers, True, key=lambda at: name in self._names_by(at)))

    def _names_by(self, number: int) -> set[str]:
        """The names set up to this line's statement. tomllib gives no positions, so this reparses."""
        for end in range(number, len(self._lines)):
            with suppress(tomllib.TOMLDecodeError):
                return set(_names(tomllib.loads("\n".join(self._lines[:end]))))
        return set(_names(self.content))

    def _syntax_fault(self, message: str) -> str:
        position = _POSITION.search(message)
        assert position, "tomllib ends every message with one"
        last = max(at for at, line in enumerate(self._lines, 1) if line.strip())
        number = int(position[1] or last)
        line, cause = self._lines[number - 1], message[: position.start()]
        culprit = line[int(position[2] or len(line)) - 1 :][:1]
        odd = [each for each in line if each in _CURLY_QUOTES] if culprit.isascii() else [culprit]
        cause = _WORD.sub(_unless_long, cause)  # tomllib quotes names, and one may be a secret
        if line.lstrip().startswith(("```", "~~~")):
            cause = "a Markdown code fence is not TOML; remove it"
        elif odd:
            cause = f"it has {character_name(odd[0])}; type the line again in plain characters"
        return _PLAIN_CAUSES.get(cause, cause) + self._shown(number)

    def _shown(self, number: int) -> str:
        line = self._lines[number - 1].strip(" \t").replace("\t", " ")
        # A value may run over several lines, so the latest line that begins an entry decides.
        entry = next((each for each in self._lines[number - 1 :: -1] if "=" in each), "")
        if self._all_secret or "salt" in (line if line.startswith("[") else entry + line).lower():
            start = _HARMLESS_START.match(line)
            kept = start.end() if start else 0
            line = line[:kept] + _WORD.sub("***", line[kept:])
        else:  # a secret may have been put in the wrong file
            kept = len(line) if line.startswith("[") else line.find(" =") + 1
            line = line[:kept] + _WORD.sub(_unless_long, line[kept:])
        escaped = (each if each.isprintable() else f"<U+{ord(each):04X}>" for each in line)
        return f" (line {number}: {''.join(escaped)[:_SHOWN_CHARACTERS]})"


def character_name(character: str) -> str:
    """Describes a character that is invisible, or that looks like another."""
    return f"a {unicodedata.name(character, 'control character').lower()}, U+{ord(character):04X}"


def _unless_long(word: re.Match[str]) -> str:
    return word[0] if len(word[0]) < _SHORTEST_SECRET else "***"


def _names(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Each entry's dotted name, in lower case."""
    for key, value in table.items():
        yield prefix + key.lower()
        if isinstance(value, dict):
            yield from _names(value, f"{prefix}{key.lower()}.")
