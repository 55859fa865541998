"""Normalises the chat messages that clients send to the one form that templates expect."""

import re
from typing import Any

from draftgate.base.errors import RequestError, quoted
from draftgate.base.strict_json import TooDeepError, parse_json, parse_objects
from draftgate.text.tools import Turn

_ROLE = re.compile(r"[\w -]{1,64}", re.ASCII)


def read_turns(messages: str, knows_developer: bool) -> list[Turn]:
    turns = []
    for at, message in enumerate(parse_objects("messages", messages)):
        try:
            turns.append(_turn(message, knows_developer))
        except ValueError as error:
            raise RequestError("messages", f"message {at} {error}") from None
    if not turns:
        raise RequestError("messages", "must not be empty")
    return turns


def _turn(message: Turn, knows_developer: bool) -> Turn:
    # Templates test whether a key is present, so they would take a null or an empty list for a call.
    turn = {key: value for key, value in message.items() if value not in (None, [])}
    role = turn.get("role")
    if not (isinstance(role, str) and _ROLE.fullmatch(role)):
        raise ValueError(f'must have a "role" that is a plain word; got {quoted(role)}')
    if role == "developer" and not knows_developer:
        turn["role"] = "system"
    turn["content"] = _text(turn.get("content", "" if role in ("assistant", "tool") else None))
    if "tool_calls" in turn:
        calls = turn["tool_calls"]
        if not (isinstance(calls, list) and all(isinstance(each, dict) for each in calls)):
            raise ValueError('must have a list of objects as its "tool_calls"')
        for call in calls:
            _decode_arguments(call.get("function", call))
    return turn


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('must have a "content" that is text')
    return "\n".join(map(str, texts))


def _decode_arguments(function: Any) -> None:
    """Parses a call's arguments, which OpenAI's clients send as text. Invalid JSON is left as it is."""
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        try:
            function["arguments"] = parse_json("arguments", function["arguments"])
        except TooDeepError as error:
            raise ValueError(f"has a call whose arguments {error.problem}") from None
        except RequestError:
            pass
