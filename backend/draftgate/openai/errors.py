"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import Any

from draftgate.base.errors import DraftgateError, RequestError, UnauthorizedError
from draftgate.gate.exchange import BodyTooLargeError

_STATUSES = {"invalid_api_key": 401, "model_not_found": 404, "overloaded": 429, "unhealthy": 503}
_WAIT = re.compile(r"retry in (\d+) s")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

# The finish reasons that are errors on this port, each with its status and its message.
INTERRUPTIONS = {
    "timeout": (504, "the answer was cut short: the request reached its time limit (timeout_s)"),
    "cancelled": (503, "the answer was cut short: it was cancelled, as when the server stops"),
}


class UnknownModelError(RequestError, code="model_not_found"):
    """It is neither the target's name nor a preset's."""


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    @property
    def headers(self) -> dict[str, str]:
        if self.status not in (429, 503):
            return {}
        wait = _WAIT.search(str(self))
        return {"Retry-After": wait[1] if wait else "1"}

    @classmethod
    def of_interruption(cls, reason: str, receipt: Mapping[str, Any]) -> "ApiError":
        error = cls(*INTERRUPTIONS[reason], code=reason)
        error.body |= receipt
        return error

    @classmethod
    def of(cls, error: DraftgateError, names: Mapping[str, str]) -> "ApiError":
        """`names` says what the client calls our fields."""
        status = _STATUSES.get(error.code, 400 if isinstance(error, RequestError) else 500)
        if isinstance(error, UnauthorizedError):
            return cls(status, "the API key is missing or wrong", code=error.code)
        if isinstance(error, BodyTooLargeError):
            return cls(413, f"the body {error.problem}")
        if isinstance(error, RequestError) and status != 429:
            field = names.get(error.field, error.field)
            return cls(status, f"{field}: {error.problem}", field, error.code)
        return cls(status, str(error), code=error.code)
