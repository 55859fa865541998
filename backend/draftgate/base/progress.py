"""How long work tells its caller where it is."""

import json
from typing import Protocol

_MARK = "draftgate-progress "


class Report(Protocol):
    def __call__(self, stage: str, done: int, total: int) -> None: ...


def silent(stage: str, done: int, total: int) -> None:
    """Report to nobody."""


def to_log(stage: str, done: int, total: int) -> None:
    """Report from inside Triton, as lines that `from_log` reads back in the launcher."""
    print(_MARK + json.dumps([stage, done, total]), flush=True)


def from_log(line: str, report: Report) -> bool:
    """Pass the line on if it is a report, and say whether it was."""
    if not line.startswith(_MARK):
        return False
    try:
        report(*json.loads(line.removeprefix(_MARK)))
    except ValueError:  # another process wrote into the middle of it
        return False
    return True
