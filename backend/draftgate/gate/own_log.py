"""The request log's lines that the gate writes itself, when the models are gone or too busy to."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from draftgate.admission.keys import Keys
from draftgate.base.errors import DraftgateError, SetupError, UnauthorizedError
from draftgate.serving.caller import Caller
from draftgate.serving.log_file import LogFile, opening_fields

_KEYS_SECONDS = 1  # how long a reading of the keys file is used for


class OwnLog:
    def __init__(self, path: Path | None, keys_path: Path | None) -> None:
        self._file = LogFile(path) if path else None
        self._keys_path, self._keys_due = keys_path, 0.0
        self._keys: Keys | None = None

    def write(
        self, caller: Caller, ending: Literal["refused", "failed"], error: DraftgateError
    ) -> None:
        if self._file:
            opening = opening_fields(caller, self._key_of(caller))
            seconds = round(time.time() - caller.arrived, 4)
            self._file.write(opening | {"ending": ending, "code": error.code, "seconds": seconds})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _key_of(self, caller: Caller) -> str | None:
        if self._keys_path and time.monotonic() > self._keys_due:
            self._keys_due = time.monotonic() + _KEYS_SECONDS
            with suppress(SetupError):
                self._keys = Keys.read(self._keys_path)
        try:
            return self._keys.name_of(caller.secret) if self._keys else None
        except UnauthorizedError:
            return None
