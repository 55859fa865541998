"""The request log: a JSON line for each request, when it ends."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftgate.admission.settings import Settings
from draftgate.base.errors import DraftgateError, RequestError
from draftgate.engine.update import Update
from draftgate.serving.caller import Caller
from draftgate.serving.log_file import LogFile, opening_fields
from draftgate.serving.signature import INPUTS
from draftgate.verify.rules import RULES

# Any other name in a refusal is a client's own text.
_OUR_FIELDS = {
    *("api_key", "body", "model", "parameters", "preset", "prompt", "route", "verifier"),
    *INPUTS,
    *Settings.model_fields,
    *(name for rule in RULES.values() for name in rule.model_fields),
}


@dataclass(eq=False)
class Entry:
    """One request's line, while it is being filled in."""

    caller: Caller = field(default_factory=lambda: Caller.take({}, ""))
    key: str | None = None
    settings: dict[str, Any] | None = None  # once it is admitted
    prompt: dict[str, str] | None = None  # its text inputs, if the operator wants text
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
            **opening_fields(self.caller, self.key),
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
    """It does nothing if the operator has named no file."""

    def __init__(self, path: Path | None, on_loss: Callable[[], None]) -> None:
        self._file = LogFile(path, on_loss) if path else None

    @property
    def unwritten(self) -> int:
        return self._file.unwritten if self._file else 0

    def write(self, entry: Entry) -> None:
        if self._file:
            self._file.write(entry.line())

    def close(self) -> None:
        if self._file:
            self._file.close()
