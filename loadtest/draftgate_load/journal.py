"""Every run's samples, appended as it ends, so that a sweep resumes."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from draftgate.base.errors import SetupError
from draftgate_load.sample import Sample


class _Entry(BaseModel):
    key: str  # a digest of all that decided the run
    samples: list[Sample]


class Journal:
    """Runs under other conditions stay in its file, unused."""

    def __init__(self, folder: Path, conditions: object) -> None:
        self._path, self._conditions = folder / "runs.jsonl", _digest(conditions)
        self._runs: dict[str, list[Sample]] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with suppress(ValidationError):  # a line that a kill cut short
                entry = _Entry.model_validate_json(line)
                self._runs[entry.key] = entry.samples

    def get(self, run: object) -> list[Sample] | None:
        """A run in which a request failed is made again, since the cause may have been put right."""
        samples = self._runs.get(self._key(run))
        return None if not samples or any(each.error for each in samples) else samples

    def forget(self) -> None:
        """Every run is then made again, and the new one stands when the file is next read."""
        self._runs.clear()

    def add(self, run: object, samples: list[Sample]) -> None:
        entry = _Entry(key=self._key(run), samples=samples)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + entry.model_dump_json())
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error}") from error

    def _key(self, run: object) -> str:
        return _digest([self._conditions, run])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
