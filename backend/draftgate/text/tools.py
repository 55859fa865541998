"""Parses a request's tools, and describes them to a model whose chat template does not."""

import json
from typing import Any, NamedTuple

from draftgate.base.errors import RequestError
from draftgate.base.strict_json import parse_objects
from draftgate.text.dialects import Dialect

Turn = dict[str, Any]
MAX_TOOLS = 1024


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any] | None  # a JSON Schema
    strict: bool


def parse_tools(text: str | None) -> list[Turn]:
    """Returns the tools as the client wrote them, for a chat template."""
    entries = parse_objects("tools", text or "[]")
    if len(entries) > MAX_TOOLS:
        raise RequestError("tools", f"must be at most {MAX_TOOLS} tools; got {len(entries)}")
    return entries


def read_tools(text: str) -> list[Tool]:
    tools = []
    for at, entry in enumerate(parse_tools(text)):
        function = _function(entry)
        name, parameters = function.get("name"), function.get("parameters")
        if not (name and isinstance(name, str) and isinstance(parameters, dict | None)):
            raise RequestError("tools", f"tool {at} needs a name, and an object as its parameters")
        tools.append(Tool(name, parameters, function.get("strict") is True))
    return tools


def with_tools_described(
    turns: list[Turn], tools: list[Turn], dialect: Dialect, has_tool_role: bool
) -> list[Turn]:
    """Describes the tools in the system turn, unless the client's own turns already name them all."""
    prompt = "\n".join(each["content"] for each in turns if each["role"] in ("system", "user"))
    if all(json.dumps(_function(each).get("name")) in prompt for each in tools):
        return turns
    listed = "\n".join(json.dumps(_function(each), ensure_ascii=False) for each in tools)
    notice = (
        f"You can call these functions:\n{listed}\n\n"
        f"To call one, reply with:\n{dialect.spell_call('function_name', {'argument': 'value'})}\n"
        "Its result then comes in the next turn. Once you have what you need, answer in words."
    )
    if not has_tool_role:
        turns = [_result_as_text(each) for each in turns]
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": notice}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{notice}"}, *turns[1:]]


def _function(entry: Turn) -> Turn:
    """Unwraps a tool or a call, which may come with or without OpenAI's `function` wrapper."""
    inner = entry.get("function")
    return inner if isinstance(inner, dict) else entry


def calls_as_text(turn: Turn, dialect: Dialect) -> Turn:
    """Writes a turn's tool calls into its content, for a template that would leave them out."""
    calls = [_function(each) for each in turn.get("tool_calls", [])]
    if not calls:
        return turn
    written = (dialect.spell_call(each.get("name"), each.get("arguments", {})) for each in calls)
    # Keep the thought: after a call that has none, SmolLM3 writes its next thought as the answer.
    reasoning = turn.get("reasoning_content")
    thought = f"\n{reasoning}\n".join(dialect.thinking) if reasoning else ""
    return {
        "role": turn["role"],
        "content": "\n".join(filter(None, [thought, turn["content"], *written])),
    }


def _result_as_text(turn: Turn) -> Turn:
    if turn["role"] != "tool":
        return turn
    return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
