"""The request log's file. Several processes append to it, and it holds only whole lines."""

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

_MOST_WAITING = 4096

_log = logging.getLogger(__name__)


def opening_fields(caller: Caller, key: str | None) -> dict[str, Any]:
    """What every line begins with."""
    return {
        "format": REQUEST_LOG_FORMAT,
        "version": 1,
        "time": datetime.fromtimestamp(caller.arrived, UTC).isoformat(timespec="milliseconds"),
        "request_id": caller.request_id,
        "port": caller.port,
        "key": key,
    }


class LogFile:
    """Writes on a thread of its own, so that a slow disk holds up no answer."""

    def __init__(self, path: Path, on_loss: Callable[[], None] = lambda: None) -> None:
        """`on_loss` is called for each line that could not be written."""
        self._path, self._on_loss, self._failing = path, on_loss, False
        self._lines: deque[dict[str, Any]] = deque()  # each stays until it is written
        self._writer = ThreadPoolExecutor(1, "draftgate-log")

    @property
    def unwritten(self) -> int:
        return len(self._lines)

    def write(self, line: dict[str, Any]) -> None:
        if self.unwritten < _MOST_WAITING:
            self._lines.append(line)
            self._writer.submit(self._write_oldest)
        else:
            self._lose("the disk is not keeping up")

    def close(self) -> None:
        self._writer.shutdown()

    def _write_oldest(self) -> None:
        try:
            _append(self._path, json.dumps(self._lines[0]).encode() + b"\n")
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
    """The file is opened each time, so that it can be rotated. It may also be a pipe."""
    with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        if size and line and _ends_mid_line(path, size):  # as a crash leaves it
            line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            with suppress(OSError):
                file.truncate(size)  # a full disk takes the start of a line
            raise


def _ends_mid_line(path: Path, size: int) -> bool:
    with suppress(OSError), open(path, "rb", 0) as file:
        return os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
    return False
