"""Translates a /v1/responses body into a chat. Nothing is stored, so the body holds all context."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from draftgate.base.errors import RequestError, quoted
from draftgate.base.schema import Schema
from draftgate.openai.bodies import Json, TranslatedCall, read_call
from draftgate.serving.signature import require_neutral

NO_STATE = "needs stored state, and this server stores nothing; send the whole history as input"
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "store")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "logprobs": (False,),
    "n": (1,),
    "num_return_sequences": (1,),
    "messages": (),
}
_CLIENT_NAMES = {
    **dict.fromkeys(["messages", "prompt"], "input"),
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


class _Translated(Schema):
    input: list[Json] | str
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[Json] = Field(default_factory=list)
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    include: list[str] = Field(default_factory=list)
    max_tool_calls: int | None = None  # limits only built-in tools, of which there are none


def read_response_call(body: Json) -> TranslatedCall:
    """Translate a body from which `model` has been removed."""
    fields = {name: value for name, value in body.items() if value is not None}
    for name in _STATEFUL:
        if fields.pop(name, False):
            raise RequestError(name, NO_STATE)
    for name in _NEUTRAL.keys() & fields.keys():
        require_neutral(name, [fields.pop(name)], _NEUTRAL[name])
    own = _Translated.parse(
        {name: fields.pop(name) for name in _Translated.model_fields & fields.keys()}
    )
    if "message.output_text.logprobs" in own.include:
        raise RequestError("include", "log-probabilities come only from /v1/chat/completions")
    instructions = [{"role": "system", "content": own.instructions}] if own.instructions else []
    items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
    form = own.text.get("format") or {"type": "text"}
    chat = {
        "messages": instructions + _messages(items),
        "tools": list(map(_tool, own.tools)),
        "max_tokens": own.max_output_tokens,
        "response_format": form | {"json_schema": form} if isinstance(form, dict) else form,
        "reasoning_effort": own.reasoning.get("effort"),
    }
    try:
        given = {name: each for name, each in chat.items() if each is not None}
        call = read_call(fields | given, chat=True)
    except RequestError as error:
        raise RequestError(_CLIENT_NAMES.get(error.field, error.field), error.problem) from None
    names = {ours: _CLIENT_NAMES.get(theirs, theirs) for ours, theirs in call.names.items()}
    return replace(call, names=_CLIENT_NAMES | names)


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise RequestError(
            "tools", f"only function tools are served; got {quoted(tool.get('type'))}"
        )
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _messages(items: list[Json]) -> list[Json]:
    """Convert input items to messages. Consecutive reasoning, text and calls form one assistant turn."""
    messages: list[Json] = []

    def assistant_turn(unless_it_has: tuple[str, ...]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message" and item.get("role") == "assistant":
            assistant_turn(("content", "tool_calls"))["content"] = _text(index, item.get("content"))
        elif kind == "message":
            messages.append(
                {"role": item.get("role"), "content": _text(index, item.get("content"))}
            )
        elif kind == "reasoning":
            thought = _text(index, item.get("content") or item.get("summary") or "")
            assistant_turn(("reasoning_content", "content", "tool_calls"))["reasoning_content"] = (
                thought
            )
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            assistant_turn(()).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = _text(index, item.get("output") or "")
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
            )
        else:
            problem = NO_STATE if kind == "item_reference" else "is not served"
            raise RequestError("input", f"item {index}, of type {quoted(kind)}, {problem}")
    return messages


def _text(index: int, content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [
        each.get("text", each.get("refusal")) if isinstance(each, dict) else None for each in parts
    ]
    if not all(isinstance(each, str) for each in texts):
        raise RequestError("input", f"item {index} must hold only text")
    return "\n".join(map(str, texts))
