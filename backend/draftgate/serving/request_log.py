"""The request log: a JSON line for each request, when it ends."""

import json
import logging
import os
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from draftgate.base.dialogues import REQUEST_LOG_FORMAT
from draftgate.base.errors import DraftgateError, RequestError, SetupError
from draftgate.engine.settings import Settings
from draftgate.engine.update import Update
from draftgate.serving.caller import Caller
from draftgate.serving.signature import INPUTS
from draftgate.verify.rules import RULES

_MOST_WAITING = 4096
# Any other name in a refusal is a client's own text.
_OUR_FIELDS = {
    *("api_key", "body", "model", "parameters", "preset", "prompt", "route", "verifier"),
    *INPUTS,
    *Settings.model_fields,
    *(name for rule in RULES.values() for name in rule.model_fields),
}

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    """One request's line, while it is being filled in."""

    caller: Caller = field(default_factory=lambda: Caller.take({}, ""))
    key: str | None = None
    settings: dict[str, Any] | None = None  # once it is admitted
    prompt: dict[str, str] | None = None  # its text inputs, if the operator wants text
    _arrived: float = field(default_factory=time.time)
    _began: float = field(default_factory=time.monotonic)
    _answer: list[str] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _ending: dict[str, Any] = field(default_factory=dict)
    _waits: dict[str, float] = field(default_factory=dict)

    def take(self, update: Update) -> None:
        if self.prompt is not None and update.index == 0:
            self._answer.append(update.text)
        self._counts["prompt_tokens"] = update.prompt_tokens or self._counts["prompt_tokens"]
        self._counts["output_tokens"] += len(update.token_ids)
        if update.error:
            self.fail(update.error)
        elif summary := update.summary:
            receipt, times = summary.receipt, summary.times
            self._ending = {"ending": summary.finish_reason}
            self._counts.update(
                {
                    name: receipt[name]
                    for name in ("cached_tokens", "relaxed_tokens", "rounds", "preemptions")
                },
                answers=1,
                drafted_tokens=summary.drafted,
                accepted_tokens=summary.accepted,
            )
            for name, moment in (("queue", "first_scheduled"), ("first_token", "first_token")):
                if then := times.get(f"{moment}_time_ns"):
                    self._waits.setdefault(
                        f"{name}_seconds", (then - times["arrival_time_ns"]) / 1e9
                    )

    def fail(self, error: Exception) -> None:
        refused = isinstance(error, RequestError) or self.settings is None
        code = error.code if isinstance(error, DraftgateError) else DraftgateError.code
        self._ending = {"ending": "refused" if refused else "failed", "code": code}
        if isinstance(error, RequestError) and error.field in _OUR_FIELDS:
            self._ending["field"] = error.field

    def line(self) -> dict[str, Any]:
        settings = {name: each for name, each in (self.settings or {}).items() if name != "key"}
        times = self._waits | {"seconds": time.monotonic() - self._began}
        return {
            "format": REQUEST_LOG_FORMAT,
            "version": 1,
            "time": datetime.fromtimestamp(self._arrived, UTC).isoformat(timespec="milliseconds"),
            "request_id": self.caller.request_id,
            "port": self.caller.port,
            "key": self.key,
            **self._ending,
            **{name: settings.pop(name) for name in ("verifier", "policy") if name in settings},
            **({"settings": settings} if settings else {}),
            **self._counts,
            **{name: round(seconds, 4) for name, seconds in times.items()},
            **self._text(),
        }

    def _text(self) -> dict[str, str]:
        if self.prompt is None or self._ending["ending"] == "refused":
            return {}
        return self.prompt | {"answer": "".join(self._answer)}


class RequestLog:
    """Writes on a thread of its own, so that a slow disk holds up no answer."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._failing = path, False
        self._lines: deque[dict[str, Any]] = deque()  # each stays until it is written
        self._writer = ThreadPoolExecutor(1, "draftgate-log")
        check_writable(path)

    @property
    def unwritten(self) -> int:
        return len(self._lines)

    def write(self, entry: Entry) -> None:
        if self._path is None:
            return
        if self.unwritten < _MOST_WAITING:
            self._lines.append(entry.line())
            self._writer.submit(self._write_oldest, self._path)
        else:
            self._complain("the disk is not keeping up")

    def close(self) -> None:
        self._writer.shutdown()

    def _write_oldest(self, path: Path) -> None:
        try:
            _append(path, json.dumps(self._lines[0]).encode() + b"\n")
            self._failing = False
        except OSError as error:
            self._complain(str(error))
        finally:
            self._lines.popleft()

    def _complain(self, reason: str) -> None:
        if not self._failing:
            _log.warning("lines of the request log are being lost: %s", reason)
        self._failing = True


def check_writable(path: Path | None) -> None:
    try:
        if path:
            _append(path, b"")
    except OSError as error:
        raise SetupError(f"--request-log: cannot write {path}: {error.strerror}") from None


def _append(path: Path, data: bytes) -> None:
    """Opened each time, so that the file can be rotated. One write, since processes share it."""
    with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
