"""OpenAI's request bodies, as our flat requests. The engine checks the values."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from pydantic import Field, StrictBool

from draftgate.base.errors import RequestError, quoted
from draftgate.base.schema import Schema
from draftgate.serving.signature import INPUT_IDS, PROMPT_INPUTS, require_neutral

_RENAMED = {"max_completion_tokens": "max_tokens", "stop": "stop_words"}
_IGNORED = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "parallel_tool_calls",
    "safety_identifier",
    "prompt_cache_key",
)
# Features that we lack, each with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "suffix": ("",),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}
_OURS_TO_SET = (
    *PROMPT_INPUTS,
    *INPUT_IDS,
    "id",
    "health",
    "exclude_input_in_output",
    "return_log_probs",
    "return_events",
    "has_tools",
)


class _Translated(Schema):
    """The fields of both routes that the engine never sees."""

    logprobs: StrictBool | int = False
    stream_options: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    chat: bool
    request: dict[str, Any]  # for Triton
    stream: bool
    usage_in_stream: bool


def read_call(body: dict[str, Any], chat: bool) -> Call:
    """`body` is without its `model`."""
    fields = {
        name: value for name, value in body.items() if value is not None and name not in _IGNORED
    }
    no_tools = fields.get("tool_choice") == "none"
    for name, neutral in _NEUTRAL.items():
        require_neutral(name, [fields.pop(name, neutral[0])], neutral)
    own = _Translated.parse(
        {name: fields.pop(name) for name in _Translated.model_fields & fields.keys()}
    )
    # A completion's `logprobs` is a count of alternatives, and 0 still asks for the token's own.
    ours: dict[str, Any] = {"return_log_probs": own.logprobs is not False}
    ours |= _chat_prompt(fields, no_tools) if chat else _plain_prompt(fields)

    request: dict[str, Any] = {}
    for name, value in fields.items():
        if name in _OURS_TO_SET:
            raise RequestError(name, "is not a field of this route")
        if request.setdefault(_RENAMED.get(name, name), value) != value:
            raise RequestError(name, f"contradicts {_RENAMED.get(name, 'its other name')}")
    if isinstance(request.get("seed"), int) and -(2**63) <= request["seed"] < 0:
        request["seed"] += 2**64  # OpenAI's is signed
    if request.get("stop_words") == []:
        del request["stop_words"]
    stream = request.get("stream") is True
    return Call(chat, request | ours, stream, bool(own.stream_options.get("include_usage")))


def _chat_prompt(fields: dict[str, Any], no_tools: bool) -> dict[str, Any]:
    messages, tools = fields.pop("messages", None), fields.pop("tools", None)
    if not isinstance(messages, list):
        raise RequestError("messages", "is required, as a list")
    prompt = {"messages": json.dumps(list(map(_for_template, messages))), "fill_context": True}
    prompt |= {"return_events": True, "has_tools": bool(tools) and not no_tools}
    if tools and not no_tools:
        prompt["tools"] = json.dumps(tools)
    if "chat_template_kwargs" in fields:
        prompt["chat_template_kwargs"] = json.dumps(fields.pop("chat_template_kwargs"))
    return prompt


def _for_template(message: Any) -> Any:
    """Templates know no `developer` role, and take a call's arguments as an object."""
    if not isinstance(message, dict):
        return message
    with contextlib.suppress(
        TypeError, KeyError, ValueError
    ):  # the template will say what is wrong
        for call in message.get("tool_calls") or []:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message | {"role": "system"} if message.get("role") == "developer" else message


def _plain_prompt(fields: dict[str, Any]) -> dict[str, Any]:
    prompt = fields.pop("prompt", None)
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        (prompt,) = prompt
    ids = isinstance(prompt, list) and prompt and all(isinstance(each, int) for each in prompt)
    if not (ids or isinstance(prompt, str)):
        raise RequestError(
            "prompt", f"must be one text or one list of token ids; got {quoted(prompt)}"
        )
    return {
        "input_ids" if ids else "text_input": prompt,
        "exclude_input_in_output": not fields.pop("echo", False),
    }
