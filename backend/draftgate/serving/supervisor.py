"""Restarts Triton, which cannot recover by itself from the loss of a Python process."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NoReturn, Self

from draftgate.base.errors import SetupError
from draftgate.serving.launcher import TritonDiedError, TritonProcess

MAX_RESTARTS, WINDOW_MINUTES = 3, 10


class Supervisor:
    """Entering the `with` starts Triton, and leaving it stops whichever one is running by then."""

    def __init__(
        self, start: Callable[[], AbstractContextManager[TritonProcess]], log: Callable[[str], None]
    ) -> None:
        self._start, self._log = start, log
        self._running = ExitStack()
        self._restarts: deque[float] = deque(maxlen=MAX_RESTARTS)

    def __enter__(self) -> Self:
        self.server = self._running.enter_context(self._start())
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.close()

    def run(self, meanwhile: Callable[[], None]) -> NoReturn:
        """Call `meanwhile` five times a second. Raises SetupError if Triton keeps dying."""
        while True:
            try:
                self.server.supervise(meanwhile)
            except TritonDiedError as death:
                self._restart(death)

    def _restart(self, death: TritonDiedError) -> None:
        now = time.monotonic()
        if len(self._restarts) == MAX_RESTARTS and now - self._restarts[0] < WINDOW_MINUTES * 60:
            raise SetupError(
                f"giving up after {MAX_RESTARTS} restarts in {WINDOW_MINUTES} minutes. {death}"
            )
        self._restarts.append(now)
        self._log(f"{death.headline}. Starting Triton again.")
        self._running.close()
        self.server = self._running.enter_context(self._start())
        self._log("Triton is ready again.")
