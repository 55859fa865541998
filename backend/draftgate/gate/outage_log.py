"""The request log's lines for requests that ended while the models, which write the rest, were gone."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from draftgate.base.errors import DraftgateError
from draftgate.engine.keys import Keys
from draftgate.serving.caller import Caller
from draftgate.serving.log_file import LogFile, opening_fields


class OutageLog:
    def __init__(self, path: Path | None, keys: Path | None) -> None:
        self._file = LogFile(path) if path else None
        self._keys = keys

    def write(
        self, caller: Caller, ending: Literal["refused", "failed"], error: DraftgateError
    ) -> None:
        if self._file:
            opening = opening_fields(caller, self._key_of(caller))
            self._file.write(opening | {"ending": ending, "code": error.code})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _key_of(self, caller: Caller) -> str | None:
        with suppress(DraftgateError):
            return Keys.read(self._keys).name_of(caller.secret) if self._keys else None
        return None
