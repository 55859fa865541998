"""Watches Triton's Python processes, which it calls stubs, to report why one of them died."""

import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_RECENT_SECONDS = 10
_TIMEOUT_MARK = "interprocess::lock_exception"  # Triton aborts with this when a stub is silent
_MODEL_FILE = re.compile(r"/(\w+)/\d+/model\.py")


class StubWatch:
    def __init__(self, triton_pid: int) -> None:
        self._names: dict[psutil.Process, str] = {}
        with suppress(psutil.NoSuchProcess):
            for stub in psutil.Process(triton_pid).children():
                model = _MODEL_FILE.search(" ".join(stub.cmdline()))
                self._names[stub] = f"the process of {model[1]}" if model else "a stub"
        self._memory_kills = _memory_kills()
        self._pause: tuple[str, float] | None = None  # the stub last seen paused, and when
        self._death: tuple[str, int | None] | None = None  # the first dead stub, and its status

    def all_alive(self) -> bool:
        """Call this several times a second, so that it also notices a pause."""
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
        """Say what died, and why. `tritons_status` is None if Triton itself still runs."""
        name, status = self._death or ("Triton", tritons_status)
        if status is None and tritons_status is not None:
            name, status = "Triton", tritons_status
        if status != -signal.SIGKILL:
            if self._pause and time.monotonic() - self._pause[1] < _RECENT_SECONDS:
                return f"{self._pause[0]} was paused, and Triton waits only a second for it"
            if name == "Triton" and any(_TIMEOUT_MARK in line for line in log):
                return "a stub was frozen or swapped out, and Triton waits only a second for it"
        if status is None:
            return f"{name} ended"
        if status >= 0:
            return f"{name} exited with status {status}"
        if status == -signal.SIGKILL and _memory_kills() > self._memory_kills:
            return f"{name} was killed, and the kernel has been killing for lack of memory"
        return f"{name} was ended by signal {-status} ({signal.strsignal(-status)})"


def _zombies_status(pid: int) -> int:
    """Read a dead process's status, in `subprocess`'s form. Only its parent could wait for it."""
    status = int(Path(f"/proc/{pid}/stat").read_text().split()[-1])
    return -(status & 0x7F) or status >> 8


def _memory_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
