"""Errors whose message is meant for the user, and is shown without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable
from typing import ClassVar

_CLOSE = 0.7  # as difflib measures it


class DraftgateError(Exception):
    """The base of every error that names its own cause. `code` is stable, and the message is not."""

    code: ClassVar[str] = "internal"
    _by_code: ClassVar[dict[str, type["DraftgateError"]]] = {}

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code:
            cls.code, cls._by_code[code] = code, cls

    def to_wire(self) -> str:
        """Triton carries only a message, so the code ends it."""
        return f"{self} [{self.code}]"

    @classmethod
    def from_wire(cls, message: str) -> "DraftgateError":
        text, _, code = message.removeprefix("in ensemble 'ensemble', ").rpartition(" [")
        kind = cls._by_code.get(code.removesuffix("]"))
        return kind.__new__(kind, text) if kind else ServerError(message)


class SetupError(DraftgateError, code="setup"):
    """The models, options or machine cannot be used as given."""


class ServerError(DraftgateError, code="server_error"):
    """The server could not be reached, or Triton itself refused or failed."""


class GenerationError(DraftgateError, code="generation_failed"):
    """A request was accepted and then failed."""


class RequestError(DraftgateError, code="invalid_request"):
    """One request is refused. The message starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")

    field = property(lambda self: str(self).partition(": ")[0])
    problem = property(lambda self: str(self).partition(": ")[2])


class TooLongError(RequestError, code="context_length_exceeded"):
    """The prompt does not fit, alone or with its answer."""


class NoTemplateError(RequestError, code="no_chat_template"):
    """The model takes only plain text."""


class BelowFloorError(RequestError, code="below_floor"):
    """It asks for fewer strict tokens than the operator allows."""


class UnauthorizedError(RequestError, code="invalid_api_key"):
    """The server has keys, and the request has none of them."""

    def __init__(self) -> None:
        super().__init__("api_key", "is missing or wrong")


class OverloadedError(RequestError, code="overloaded"):
    """The only refusal worth retrying."""

    def __init__(self, problem: str) -> None:
        super().__init__(self.code, problem)


class UnhealthyError(DraftgateError, code="unhealthy"):
    """The engine is not working, whatever the request."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{self.code}: {problem}")


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for an error message: escaped, and cut so that it cannot flood a log."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggestion(name: str, names: Iterable[str], lead: str) -> str:
    """`lead` and the nearest name, or nothing if none is close."""
    close = difflib.get_close_matches(name[:100].lower(), list(names), n=1, cutoff=_CLOSE)
    return f"{lead} {close[0]!r}" if close else ""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SetupError(
                f"{module} is not installed. It comes with the '{extra}' extra: "
                f"run {pip_command(extra)}."
            )


def pip_command(extra: str) -> str:
    """pip finds the installed draftgate by its name, whether a wheel or a checkout put it there."""
    return f"`pip install 'draftgate[{extra}]'`"


def require_engine() -> None:
    require_extra("engine", "torch", "transformers", "psutil")
