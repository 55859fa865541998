"""Errors whose message is meant for the user, and is shown without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class DraftgateError(Exception):
    """The base of every error that names its own cause."""


class SetupError(DraftgateError):
    """The models, options or machine cannot be used as given."""


class RequestError(DraftgateError):
    """One request is refused. The message starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field, self.problem = field, problem


class OverloadedError(RequestError):
    """The only refusal worth retrying. Triton gives them all one status, hence the prefix."""

    def __init__(self, problem: str) -> None:
        super().__init__("overloaded", problem)


class UnhealthyError(DraftgateError):
    """The engine is not working, whatever the request."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"unhealthy: {problem}")


class GenerationError(DraftgateError):
    """A request was accepted and then failed."""


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for an error message: escaped, and cut so that it cannot flood a log."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def nearest(name: str, names: Iterable[str]) -> str:
    return difflib.get_close_matches(name[:100].lower(), list(names), n=1, cutoff=0)[0]


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SetupError(
                f"{module} is not installed. It comes with the '{extra}' extra: "
                f"run `pip install '.[{extra}]'` in the draftgate checkout."
            )


def require_engine() -> None:
    require_extra("engine", "torch", "transformers", "psutil")
