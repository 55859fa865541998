"""Takes `<tool_call>` blocks out of a stream of text."""

import json
import uuid
from typing import Any

from draftgate.text.streaming import PhraseMatcher

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class ToolCallReader:
    """Qwen writes one JSON object in a block, and SmolLM2 a list. Any other block stays text."""

    def __init__(self) -> None:
        self._matcher = PhraseMatcher([_OPEN])
        self._block: list[str] | None = None
        self.calls: list[dict[str, Any]] = []

    def push(self, text: str) -> str:
        """Returns the text that is known to be outside any call."""
        outside: list[str] = []
        for character in text:  # one at a time, since a chunk may hold several tags
            released, found = self._matcher.push(character)
            (outside if self._block is None else self._block).append(released)
            if found and self._block is None:
                self._block, self._matcher = [], PhraseMatcher([_CLOSE])
            elif found:
                outside.append(self._end_block(_CLOSE))
        return "".join(outside)

    def finish(self) -> str:
        """A model may end its turn without closing the block."""
        held = self._matcher.held
        return held if self._block is None else self._end_block(held)

    def _end_block(self, closing: str) -> str:
        content = "".join(self._block or [])
        self._block, self._matcher = None, PhraseMatcher([_OPEN])
        try:
            parsed = json.loads(content)
            calls = [_call(each) for each in (parsed if isinstance(parsed, list) else [parsed])]
        except (ValueError, TypeError, KeyError, RecursionError):
            return _OPEN + content + closing
        self.calls += calls
        return ""


def _call(written: Any) -> dict[str, Any]:
    if not isinstance(written["name"], str):
        raise TypeError
    arguments = written.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": written["name"], "arguments": text},
    }
