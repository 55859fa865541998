"""What the users send: a weighted mix of verifier settings, over a list of prompts."""

import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftgate.base.dialogues import Dialogue
from draftgate.base.errors import SetupError, quoted
from draftgate.serving.settings_text import parse_assignments

BASELINE = "target"
_PART = re.compile(
    r"(?:(?P<weight>\d*\.?\d+)\s*\*\s*)?(?P<label>(?P<name>[A-Za-z]\w*)(?::(?P<settings>.+))?)"
)
_PLUS = re.compile(r"(?<![\d.][eE])\+")  # but not the one in 1e+3


class Choice(NamedTuple):
    label: str
    weight: float
    settings: dict[str, Any]


def parse_mix(text: str) -> list[Choice]:
    """`lossless`, `lossy:epsilon=0.5,k=3`, `target`, or a mix such as `3*lossless + mars`."""
    choices = []
    for part in _PLUS.split(text):
        found = _PART.fullmatch(part.strip())
        if not found or float(found["weight"] or 1) == 0:
            raise SetupError(
                "a verifier is [WEIGHT*]NAME[:SETTING=VALUE,...], and + joins several, as in "
                f"3*lossless+lossy:epsilon=0.5; got {quoted(text)}"
            )
        name = found["name"].lower()
        settings: dict[str, Any] = (
            {"num_draft_tokens": 0} if name == BASELINE else {"verifier": name}
        )
        if found["settings"]:
            settings |= parse_assignments(found["settings"])
        choices.append(Choice(found["label"], float(found["weight"] or 1), settings))
    return choices


@dataclass(frozen=True)
class Workload:
    mix: list[Choice]
    prompts: list[Dialogue]
    chat: bool
    settings: dict[str, Any]  # for every request, unless its choice says otherwise
    salt: str  # new for each run

    def request(self, index: int) -> tuple[str, dict[str, Any]]:
        """The label and body of a run's nth request, which are the same in every run."""
        (choice,) = random.Random(index).choices(self.mix, [each.weight for each in self.mix])
        lap, place = divmod(index, len(self.prompts))
        prompt = self.prompts[place]
        text = prompt.inputs if self.chat else {"text_input": prompt.text}
        # Requests share a system prompt, as real ones do. But none finds its own prompt cached,
        # by an earlier run or by an earlier lap of a short list.
        return choice.label, text | {
            "cache_salt": f"{self.salt}-{lap}"
        } | self.settings | choice.settings
