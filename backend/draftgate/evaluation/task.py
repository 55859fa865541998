"""What every task is."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from draftgate.datafiles import Shots


@dataclass(frozen=True)
class Example:
    question: str
    system: str | None = None
    reference: dict[str, Any] = field(default_factory=dict)  # whatever the scorer needs
    shots: Shots = ()

    @property
    def key(self) -> str:
        """The same for the same prompt, wherever it stands in whichever file."""
        return hashlib.sha256(
            json.dumps([self.system, self.question, *self.shots]).encode()
        ).hexdigest()[:16]


Scorer = Callable[[Example, str], float]  # an answer's utility, from 0 to 1


@dataclass(frozen=True)
class Task:
    name: str
    examples: list[Example]
    score: Scorer
