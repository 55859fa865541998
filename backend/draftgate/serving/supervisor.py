"""Keeps a Triton running. It cannot recover by itself from the loss of a Python process."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NoReturn, Self

from draftgate.base.errors import SetupError
from draftgate.serving.launcher import Server, TritonDiedError

MOST_RESTARTS, WINDOW_MINUTES = 3, 10


class Supervisor:
    """Entering the `with` starts Triton, and leaving it stops whichever one is running by then."""

    def __init__(
        self, start: Callable[[], AbstractContextManager[Server]], say: Callable[[str], None]
    ) -> None:
        self._start, self._say = start, say
        self._running = ExitStack()
        self._restarts: deque[float] = deque(maxlen=MOST_RESTARTS)

    def __enter__(self) -> Self:
        self.server = self._running.enter_context(self._start())
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.close()

    def run(self, meanwhile: Callable[[], None]) -> NoReturn:
        """Calls `meanwhile` now and then. Raises SetupError when Triton cannot be kept running."""
        while True:
            try:
                self.server.supervise(meanwhile)
            except TritonDiedError as death:
                self._restart(death)

    def _restart(self, death: TritonDiedError) -> None:
        now = time.monotonic()
        if len(self._restarts) == MOST_RESTARTS and now - self._restarts[0] < WINDOW_MINUTES * 60:
            raise SetupError(
                f"giving up after {MOST_RESTARTS} restarts in {WINDOW_MINUTES} minutes. {death}"
            )
        self._restarts.append(now)
        self._say(f"{death.headline}. Starting Triton again.")
        self._running.close()
        self.server = self._running.enter_context(self._start())
        self._say("Triton is ready again.")
