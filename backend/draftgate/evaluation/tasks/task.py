"""What every task is."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from draftgate.base.datafiles import Shots
from draftgate.text.dialects import DIALECTS


@dataclass(frozen=True)
class Example:
    question: str
    system: str | None = None
    reference: dict[str, Any] = field(default_factory=dict)  # whatever the scorer needs
    shots: Shots = ()
    opening: str = ""  # of the answer, which the client writes

    @property
    def key(self) -> str:
        """The same for the same prompt, wherever it stands in whichever file."""
        return hashlib.sha256(
            json.dumps(
                [self.system, self.question, *self.shots, *filter(None, [self.opening])]
            ).encode()
        ).hexdigest()[:16]


Scorer = Callable[[Example, str], float]  # an answer's utility, from 0 to 1


@dataclass(frozen=True)
class Task:
    name: str
    examples: list[Example]
    measures: Mapping[str, Scorer]  # by what a 1 means; the first is the task's utility
    max_tokens: int = 512  # enough for a usual answer
    judge: str | None = None  # the model that scores it, if one does

    @property
    def score(self) -> Scorer:
        return next(iter(self.measures.values()))

    @property
    def digest(self) -> str:
        """Changes with any prompt or right answer."""
        content = json.dumps([[each.key, each.reference] for each in self.examples], default=str)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def after_thinking(answer: str) -> str:
    """What a reasoning model says to its user: nothing, if it was cut off while thinking."""
    for begin, end in {each.thinking for each in DIALECTS.values()}:
        answer = answer.rpartition(end)[2].partition(begin)[0]
    return answer
