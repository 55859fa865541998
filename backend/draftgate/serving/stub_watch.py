"""Watches Triton and its Python processes, the stubs, so that a death can be given its real cause."""

import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_RECENT_SECONDS = 10
_GAVE_UP = "interprocess::lock_exception"  # what Triton aborts with, after a stub was silent
_MODEL_FILE = re.compile(r"/(\w+)/\d+/model\.py")


class StubWatch:
    def __init__(self, triton_pid: int) -> None:
        self._names: dict[psutil.Process, str] = {}
        with suppress(psutil.NoSuchProcess):
            for stub in psutil.Process(triton_pid).children():
                model = _MODEL_FILE.search(" ".join(stub.cmdline()))
                self._names[stub] = f"the process of {model[1]}" if model else "a stub"
        self._memory_kills = _memory_kills()
        self._pause: tuple[str, float] | None = None  # whose, and when it was last seen
        self._death: tuple[str, int | None] | None = None  # whose, and its status if that is known

    def all_alive(self) -> bool:
        """To be called several times a second."""
        for stub, name in self._names.items():
            try:
                status = stub.status()
                if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    self._pause = name, time.monotonic()
                elif status == psutil.STATUS_ZOMBIE:
                    self._death = self._death or (name, _zombies_status(stub.pid))
            except (psutil.NoSuchProcess, OSError):
                self._death = self._death or (name, None)
        return self._death is None

    def cause(self, tritons_status: int | None, log: Iterable[str]) -> str:
        """`tritons_status` is None if Triton itself still runs."""
        name, status = self._death or ("Triton", tritons_status)
        if status is None and tritons_status is not None:
            name, status = "Triton", tritons_status
        if status != -signal.SIGKILL:
            if self._pause and time.monotonic() - self._pause[1] < _RECENT_SECONDS:
                return f"{self._pause[0]} was paused, and Triton waits only a second for it"
            if name == "Triton" and any(_GAVE_UP in line for line in log):
                return "a stub was frozen or swapped out, and Triton waits only a second for it"
        if status is None:
            return f"{name} ended"
        if status >= 0:
            return f"{name} exited with status {status}"
        if status == -signal.SIGKILL and _memory_kills() > self._memory_kills:
            return f"{name} was killed, and the kernel has been killing for lack of memory"
        return f"{name} was ended by signal {-status} ({signal.strsignal(-status)})"


def _zombies_status(pid: int) -> int:
    """As `subprocess` gives one. Only its parent could wait for it."""
    status = int(Path(f"/proc/{pid}/stat").read_text().split()[-1])
    return -(status & 0x7F) or status >> 8


def _memory_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
