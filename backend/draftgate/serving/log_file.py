"""The request log's file. Several processes append to it, and each writes only whole lines."""

import fcntl
import json
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from draftgate.base.dialogues import REQUEST_LOG_FORMAT
from draftgate.base.errors import SetupError
from draftgate.serving.caller import Caller

_MAX_UNWRITTEN = 4096

_log = logging.getLogger(__name__)


def opening_fields(caller: Caller, key: str | None) -> dict[str, Any]:
    """Return the fields with which every line begins."""
    return {
        "format": REQUEST_LOG_FORMAT,
        "version": 1,
        "time": datetime.fromtimestamp(caller.arrived, UTC).isoformat(timespec="milliseconds"),
        "request_id": caller.request_id,
        "port": caller.envelope.port,
        "key": key,
    }


class LogFile:
    """Writes on a thread of its own, so that a slow disk holds up no answer."""

    def __init__(self, path: Path | None, on_loss: Callable[[], None] = lambda: None) -> None:
        """With no path nothing is written. `on_loss` is called for each line that is lost."""
        self._path, self._on_loss, self._failing = path, on_loss, False
        self._lines: deque[dict[str, Any]] = deque()  # a line stays here until it is written
        self._writer = ThreadPoolExecutor(1, "draftgate-log")

    @property
    def unwritten(self) -> int:
        return len(self._lines)

    def write(self, line: dict[str, Any]) -> None:
        if self.unwritten >= _MAX_UNWRITTEN:
            self._lose("the disk is not keeping up")
        elif self._path:
            self._lines.append(line)
            self._writer.submit(self._write_oldest, self._path)

    def close(self) -> None:
        self._writer.shutdown()

    def _write_oldest(self, path: Path) -> None:
        try:
            _append(path, json.dumps(self._lines[0]).encode() + b"\n")
            self._failing = False
        except OSError as error:
            self._lose(str(error))
        finally:
            self._lines.popleft()

    def _lose(self, reason: str) -> None:
        if not self._failing:
            _log.warning("lines of the request log are being lost: %s", reason)
        self._failing = True
        self._on_loss()


def check_writable(path: Path | None) -> None:
    try:
        if path:
            _append(path, b"")
    except OSError as error:
        raise SetupError(f"--request-log: cannot write {path}: {error.strerror}") from None


def _append(path: Path, line: bytes) -> None:
    """Open the file for each line, so that the operator can rotate it. The path may be a pipe."""
    with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        if size and line and _ends_mid_line(path, size):  # a crash tore the last line
            line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            with suppress(OSError):
                file.truncate(size)  # a full disk may have taken half of the line
            raise


def _ends_mid_line(path: Path, size: int) -> bool:
    with suppress(OSError), open(path, "rb", 0) as file:
        return os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
    return False
