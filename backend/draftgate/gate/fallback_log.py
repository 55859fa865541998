"""The gate writes a request's log line itself when the models are gone, or too busy to write it."""

import time
from contextlib import suppress
from pathlib import Path

from draftgate.admission.keys import Keys
from draftgate.base.errors import DraftgateError, SetupError, UnauthorizedError
from draftgate.serving.caller import Caller
from draftgate.serving.log_file import LogFile, opening_fields

_KEYS_SECONDS = 1  # the keys file is read at most this often


class FallbackLog(LogFile):
    def __init__(self, path: Path | None, keys_path: Path | None) -> None:
        super().__init__(path)
        self._keys_path, self._keys_due = path and keys_path, 0.0
        self._keys: Keys | None = None

    def record(self, caller: Caller, ending: str, error: DraftgateError) -> None:
        """`ending` is `refused` or `failed`."""
        opening = opening_fields(caller, self._key_of(caller))
        seconds = round(time.time() - caller.arrived, 4)
        self.write(opening | {"ending": ending, "code": error.code, "seconds": seconds})

    def _key_of(self, caller: Caller) -> str | None:
        if self._keys_path and time.monotonic() > self._keys_due:
            self._keys_due = time.monotonic() + _KEYS_SECONDS
            with suppress(SetupError):
                self._keys = Keys.read(self._keys_path)
        try:
            return self._keys.name_of(caller.secret) if self._keys else None
        except UnauthorizedError:
            return None
