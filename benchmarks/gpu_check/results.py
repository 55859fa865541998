"""Writes the results folder as the check goes, since a borrowed host may end the run at any time."""

import json
from pathlib import Path

MOST_BYTES = 16 << 20
_CUT = b"[earlier output is left out]\n"


class Results:
    """Writes one part's file and its line of the summary. Other parts' results are left alone."""

    def __init__(self, folder: Path, part: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._part, self._summary = part, folder / "summary.json"
        self._log, self._figures = folder / f"{part}.log", folder / f"{part}.json"
        self._log.unlink(missing_ok=True)
        self._figures.unlink(missing_ok=True)
        self.conclude("unfinished")

    def log(self, output: bytes) -> None:
        with self._log.open("ab") as log:
            if log.tell() + len(output) <= MOST_BYTES:
                log.write(output)
                return
        self._log.write_bytes(_CUT + (self._log.read_bytes() + output)[-MOST_BYTES // 2 :])

    def replace_log(self, figures: bytes) -> None:
        self._log.write_bytes(figures)
        self._log.replace(self._figures)

    def conclude(self, outcome: str) -> None:
        summary = json.loads(self._summary.read_text()) if self._summary.exists() else {}
        partial = self._summary.with_suffix(".partial")
        partial.write_text(json.dumps(summary | {self._part: outcome}, indent=2) + "\n")
        partial.replace(self._summary)
