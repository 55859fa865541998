"""An incremental parser for the text after a tool call's opener. It reads a character at a time."""

import json
import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

from draftgate.text.dialects import Dialect

T = TypeVar("T")
Reading = Generator[None, str, T]  # a parser that is sent one character at a time, and returns a T

_ARGUMENTS = ("arguments", "parameters")
_BARE_KEYS = ("name", "type", "id", *_ARGUMENTS)
_NAME = re.compile(r"[\w.-]")
_OUTSIDE_STRINGS = re.compile(r'[\w\s{}\[\]",:.+-]')


class Event(NamedTuple):
    kind: Literal["text", "reasoning", "call", "arguments"]
    text: str  # a `call` holds the function's name; `arguments` continue the latest call


class _NoCallError(Exception):
    pass


class CallReader:
    """Emits a `call` event once the name is known and the arguments begin, then streams those."""

    def __init__(self, dialect: Dialect, bare: bool, emit: Callable[[Event], None]) -> None:
        self._dialect, self._bare, self._emit = dialect, bare, emit
        self.announced = False
        self.unread = ""  # the last character, if it was not a part of the calls
        self._reading = self._calls()
        next(self._reading)

    def push(self, character: str) -> bool:
        """Reads one character. Returns False once the calls have ended, or proved not to be calls."""
        try:
            self._reading.send(character)
        except _NoCallError:
            self.unread = character
        except StopIteration:
            pass
        else:
            return True
        return False

    def _calls(self) -> Reading[None]:
        first = yield from self._next_non_space()
        if first == "[":
            first = ","
            while first == ",":
                yield from self._object((yield from self._next_non_space()))
                first = yield from self._next_non_space()
            _expect(first == "]")
        elif first != "{" and self._dialect.separators:
            yield from self._named(first)
        else:
            yield from self._object(first)

    def _named(self, character: str) -> Reading[None]:
        name = ""
        while _NAME.match(character):
            name, character = name + character, (yield)
        _expect(bool(name) and character in "[{")
        while character != "{":  # the separators, and an id between them
            character = yield
            _expect(character in "[]{" or bool(_NAME.match(character)))
        self._emit_call(name)
        yield from self._value(character, self._emit_arguments, reported=True)

    def _object(self, character: str) -> Reading[None]:
        _expect(character == "{")
        name, arguments, streamed, character = None, None, False, ","
        while character == ",":
            key = yield from self._string((yield from self._next_non_space()))
            _expect(
                (yield from self._next_non_space()) == ":" and (key in _BARE_KEYS or not self._bare)
            )
            character, after = (yield from self._next_non_space()), ""
            if key == "name" and name is None:
                name = yield from self._string(character)
            elif key not in _ARGUMENTS or streamed:
                after = yield from self._value(character, lambda _: None)
            elif character == '"':
                arguments = yield from self._string(character)
            elif character == "{" and name:
                self._emit_call(name)
                yield from self._value(character, self._emit_arguments, reported=True)
                streamed = True
            else:
                parts: list[str] = []
                after = yield from self._value(character, parts.append)
                arguments = "".join(parts)
            character = after.strip() or (yield from self._next_non_space())
        _expect(character == "}")
        if not streamed:
            _expect(bool(name) and (arguments is not None or not self._bare))
            self._emit_call(str(name))
            self._emit_arguments("{}" if arguments in (None, "null") else str(arguments))

    def _string(self, character: str) -> Reading[str]:
        _expect(character == '"')
        parts: list[str] = []
        yield from self._value(character, parts.append)
        try:
            # Replace any lone surrogate, which could not be sent to the client as UTF-8.
            return str(json.loads("".join(parts), strict=False)).encode(errors="replace").decode()
        except ValueError:
            raise _NoCallError from None

    def _value(
        self, character: str, take: Callable[[str], None], reported: bool = False
    ) -> Reading[str]:
        """Passes a JSON value's characters to `take`. Returns the character after a number or word.
        Arguments that are being `reported` to a client continue past invalid JSON, up to the call's
        closer.
        """
        if character not in '"[{':
            while _NAME.match(character) or character == "+":
                take(character)
                character = yield
            return character
        depth, quoted, escaped = 0, False, False
        while True:
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                runs_on = reported and character != self._dialect.closer[:1]
                _expect(runs_on or bool(_OUTSIDE_STRINGS.match(character)))
                quoted = character == '"'
                depth += (character in "[{") - (character in "]}")
            take(character)
            if not (depth or quoted):
                return ""
            character = yield

    def _next_non_space(self) -> Reading[str]:
        while (character := (yield)).isspace():
            pass
        return character

    def _emit_call(self, name: str) -> None:
        self.announced = True
        self._emit(Event("call", name))

    def _emit_arguments(self, text: str) -> None:
        self._emit(Event("arguments", text))


def _expect(holds: bool) -> None:
    if not holds:
        raise _NoCallError
