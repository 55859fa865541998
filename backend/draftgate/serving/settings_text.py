"""Parses request settings as people type them on a command line."""

import json
import re
from typing import Any

from draftgate.base.errors import RequestError, SetupError, quoted
from draftgate.serving.signature import SETTING_INPUTS, typed

_COMMA = re.compile(r",(?=\s*[\w-]+\s*=)")  # skips the commas in a JSON list


def parse_assignments(text: str) -> dict[str, Any]:
    """Parse a list of the form NAME=VALUE,NAME=VALUE."""
    return dict(map(parse_assignment, _COMMA.split(text)))


def parse_assignment(assignment: str) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise SetupError(f"a setting is NAME=VALUE; got {quoted(assignment)}")
    name = name.strip().replace("-", "_")
    name = "num_draft_tokens" if name == "k" else name
    # A parameter may come as text, but Triton wants a tensor in its own type.
    if name not in SETTING_INPUTS:
        return name, value
    try:
        if name in ("stop_words", "bad_words"):
            return name, json.loads(value) if value.startswith('["') else [value]
        return name, typed(name, value.strip(), from_text=True)[0]
    except (ValueError, RequestError):
        raise SetupError(f"{name}: cannot read {quoted(value)} as its value") from None
