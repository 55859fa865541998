"""What every task is."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from draftgate.base.dialogues import Dialogue, Shots
from draftgate.text.dialects import DIALECTS


@dataclass(frozen=True)
class Example:
    question: str
    system: str | None = None
    reference: dict[str, Any] = field(default_factory=dict)  # whatever the scorer needs
    shots: Shots = ()
    opening: str = ""  # of the answer, which the client writes
    history: Dialogue | None = None  # where the fields above cannot hold all that is asked

    @classmethod
    def of(cls, dialogue: Dialogue, reference: dict[str, Any]) -> Self:
        first = dialogue.messages[0]
        system = first["content"] if first["role"] == "system" else None
        plain = dialogue == Dialogue.asking(dialogue.question, system)
        return cls(dialogue.question, system, reference, history=None if plain else dialogue)

    @property
    def dialogue(self) -> Dialogue:
        return self.history or Dialogue.asking(self.question, self.system, self.shots, self.opening)

    @cached_property
    def key(self) -> str:
        """The same for the same prompt, wherever it stands in whichever file."""
        more = filter(None, [self.opening, self.history and self.history.inputs])
        content = json.dumps([self.system, self.question, *self.shots, *more])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


Scorer = Callable[[Example, str], float]  # an answer's utility, from 0 to 1


@dataclass(frozen=True)
class Task:
    name: str
    examples: list[Example]
    measures: Mapping[str, Scorer]  # by what a 1 means; the first is the task's utility
    max_tokens: int = 512  # enough for a usual answer
    judge: str | None = None  # the model that scores it, if one does
    # For a task that compares with the target's own answers: those, by key, once a study has them.
    baselines: dict[str, str] | None = None
    reads_calls: bool = (
        False  # its scorers get an answer's tool calls as JSON, in place of its text
    )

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
