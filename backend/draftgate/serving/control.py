"""The operator's orders to the Python processes of a running Triton: reload, and drain."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from draftgate.base.errors import SetupError
from draftgate.serving.local_socket import Answering, ask, exists

_READ_SECONDS = 20
_CANCEL_SECONDS = 5
_POLL_SECONDS = 0.05

Apply = Callable[[], None]

_log = logging.getLogger(__name__)


class Controlled:
    """The side of one model instance."""

    def __init__(
        self,
        reread: Callable[[], tuple[str | None, Apply]],
        on_reload: Callable[[bool], None] = lambda succeeded: None,
        drain: Callable[[bool], int] = lambda cancel: 0,
    ) -> None:
        """`reread` gives the new policy's name, and `drain` how many requests are still open."""
        self._reread, self._on_reload, self._drain = reread, on_reload, drain
        self._staged: Apply | None = None
        self._server = Answering(f"control-{os.getpid()}", self._answer)

    def close(self) -> None:
        self._server.close()

    def _answer(self, order: dict[str, Any]) -> dict[str, Any]:
        match order:
            case {"do": "read"}:
                self._staged = None
                try:
                    name, self._staged = self._reread()
                except SetupError as error:
                    return {"problem": str(error)}
                return {"policy": name}
            case {"do": "settle", "apply": apply}:
                if apply and self._staged:
                    self._staged()
                self._staged = None
                self._on_reload(apply)
                return {"settled": True}
            case {"do": "drain", "cancel": cancel}:
                return {"open": self._drain(cancel)}
            case {"do": "say", "line": line}:
                _log.warning("%s", line)
                return {"said": True}
        return {}


class Control:
    """The operator's side. `pid` is that of Triton, or of whatever started it."""

    def __init__(self, pid: int) -> None:
        import psutil

        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(pid).children(recursive=True)
        names = [f"control-{each.pid}" for each in family]
        self._pid, self._names = pid, list(filter(exists, names))

    def reload(self) -> str | None:
        """Every process takes the new files, or none does. Returns the policy's name."""
        if not self._names:
            raise SetupError(f"process {self._pid} runs no draftgate models")
        silent = {"problem": "a model instance does not answer, or is another user's"}
        answers = [ask(name, {"do": "read"}, silent, _READ_SECONDS) for name in self._names]
        problems = [each["problem"] for each in answers if "problem" in each]
        if not problems and any(each != answers[0] for each in answers):
            problems = ["the policy changed while it was being read"]
        settled = self._tell({"do": "settle", "apply": not problems})
        if problems:
            raise SetupError(f"nothing was reloaded: {problems[0]}")
        if not all(settled):
            raise SetupError("not every model instance says that it has reloaded; try again")
        return answers[0]["policy"]

    def drain(self, seconds: float) -> None:
        """New requests are refused. Those that outlast `seconds` end as cancelled."""
        for cancel, patience in ((False, seconds), (True, _CANCEL_SECONDS)):
            deadline, order = time.monotonic() + patience, {"do": "drain", "cancel": cancel}
            with suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
                while (
                    any(each.get("open") for each in self._tell(order))
                    and time.monotonic() < deadline
                ):
                    time.sleep(_POLL_SECONDS)

    def say(self, line: str) -> None:
        """Put a line in the server's own output, once."""
        for name in self._names:
            if ask(name, {"do": "say", "line": line}, None):
                return

    def all_answer(self) -> bool:
        return all(ask(name, {}, None) is not None for name in self._names)

    def _tell(self, order: dict[str, Any]) -> list[dict[str, Any]]:
        return [ask(name, order, {}) for name in self._names]
