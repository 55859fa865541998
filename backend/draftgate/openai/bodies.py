"""Translates OpenAI's request bodies into our flat requests. The engine checks the values."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, StrictBool

from draftgate.base.errors import RequestError, quoted
from draftgate.base.options import MAX_LOG_PROBS, check_copied_log_probs
from draftgate.base.schema import Schema
from draftgate.serving.caller import GATE_PREFIX
from draftgate.serving.signature import (
    INPUT_IDS,
    PROMPT_INPUTS,
    UNSUPPORTED_INPUTS,
    answers_to,
    require_neutral,
)
from draftgate.serving.sizes import MAX_IDS

Json = dict[str, Any]

MAX_ANSWERS = 256
_DEFAULT_COMPLETION_TOKENS = 256
_MAX_COPIED_BYTES = 1 << 23  # each prompt goes to Triton with all the settings
_GUIDE, _GUIDE_TYPE = "guided_decoding_guide", "guided_decoding_guide_type"
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "stop": "stop_words",
    "n": "num_return_sequences",
}
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_RESERVED = (
    *PROMPT_INPUTS,
    *INPUT_IDS,
    *("id", "health", "exclude_input_in_output", "has_tools", "api_key", "request_id"),
    *("return_log_probs", "return_events", "prompt_logprobs"),
)
_TEMPLATE_VARIABLES = ("continue_final_message", "add_generation_prompt", "reasoning_effort")
_CLIENT_NAMES = {"text_input": "prompt", "input_ids": "prompt", "preset": "model"}


class _Translated(Schema):
    """The fields of a chat or a completion that must be translated before they reach the engine."""

    logprobs: StrictBool | int = False
    top_logprobs: int = Field(0, ge=0)
    stream_options: Json = Field(default_factory=dict)
    response_format: Json = Field({"type": "text"})
    tool_choice: Json | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class TranslatedCall:
    chat: bool
    requests: list[Json]  # for Triton, one for each prompt
    answers: int  # for each prompt
    stream: bool
    usage_in_stream: bool
    logprobs: int | None  # how many top log-probabilities to show, or None for no log-probabilities
    names: dict[str, str]  # the client's names for our fields, for error messages


def read_call(body: Json, chat: bool) -> TranslatedCall:
    """Translate the body of a chat or a completion, from which `model` has been removed."""
    fields = {
        name: value for name, value in body.items() if value is not None and name not in _IGNORED
    }
    require_neutral("best_of", [fields.pop("best_of", 1)], (1, fields.get("n")))
    require_neutral("suffix", [fields.pop("suffix", "")], ("",))
    own = _Translated.parse(
        {name: fields.pop(name) for name in _Translated.model_fields & fields.keys()}
    )
    top_count = _top_count(own, chat)
    prompts = [_chat_prompt(fields, own)] if chat else _plain_prompts(fields, own, top_count)
    guide = _guide(own.response_format)
    if clash := guide.keys() & fields.keys():
        raise RequestError("response_format", f"contradicts {min(clash)}")
    request = _settings(fields) | guide | ({} if top_count is None else {"top_logprobs": top_count})

    answers = request.get("num_return_sequences", 1)
    if len(prompts) > 1:
        _check_batch(prompts, request, top_count)
    names = _CLIENT_NAMES | {_RENAMED[name]: name for name in _RENAMED.keys() & fields.keys()}
    return TranslatedCall(
        chat=chat,
        requests=[request | each for each in prompts],
        answers=answers,
        stream=request.get("stream") is True,
        usage_in_stream=bool(own.stream_options.get("include_usage")),
        logprobs=top_count,
        names=names
        | dict.fromkeys(guide, "response_format")
        | ({} if chat else {"top_logprobs": "logprobs"}),
    )


def _check_batch(prompts: list[Json], request: Json, top_count: int | None) -> None:
    """The engine limits each prompt's request alone, so a list of prompts is limited here."""
    answers = max(1, answers_to(request))
    _check_answer_count(len(prompts) * answers)
    if len(prompts) * len(json.dumps(request)) > _MAX_COPIED_BYTES:
        raise RequestError("prompt", "with settings so large, send fewer prompts at once")
    echoed = (
        sum(map(_max_prompt_tokens, prompts)) if not prompts[0]["exclude_input_in_output"] else 0
    )
    if answers > 1 and answers * echoed > MAX_IDS:
        raise RequestError("prompt", f"with echo, n times their length must be at most {MAX_IDS}")
    if top_count is None:
        return
    check_copied_log_probs(answers, echoed, top_count)
    length = request.get("max_tokens")
    if not isinstance(length, int):
        if request.keys() & {"fill_context", "min_tokens", "min_length"}:
            raise RequestError("max_tokens", "is required with these settings and several prompts")
        length = _DEFAULT_COMPLETION_TOKENS
    if answers * (1 + top_count) * (echoed + len(prompts) * length) > MAX_LOG_PROBS:
        raise RequestError(
            "logprobs",
            f"a reply holds at most {MAX_LOG_PROBS} log-probabilities, over all its prompts, "
            "answers, tokens and alternatives. Ask for fewer of one of them",
        )


def _check_answer_count(count: int) -> None:
    if count > MAX_ANSWERS:
        raise RequestError("prompt", f"the prompts times n must be at most {MAX_ANSWERS}")


def _max_prompt_tokens(prompt: Json) -> int:
    """Return an upper bound. A text has not been tokenized yet, so each byte counts as a token."""
    return len(prompt.get("input_ids") or prompt["text_input"].encode(errors="replace"))


def _settings(fields: Json) -> Json:
    request: Json = {}
    for name, value in fields.items():
        if name in _RESERVED or name.startswith(GATE_PREFIX):
            raise RequestError(name, "is not a field of this route")
        if name in UNSUPPORTED_INPUTS:  # checked once here, and not once for each prompt
            values = value if isinstance(value, list) else [value]
            require_neutral(name, values, UNSUPPORTED_INPUTS[name][1])
        elif request.setdefault(_RENAMED.get(name, name), value) != value:
            raise RequestError(name, f"contradicts {_RENAMED.get(name, 'its other name')}")
    if isinstance(request.get("seed"), int) and -(2**63) <= request["seed"] < 0:
        request["seed"] += 2**64  # OpenAI's seed is signed
    if request.get("top_k") == -1:  # vLLM's "off"
        request["top_k"] = 0
    if (
        request.get("top_p") == 0
    ):  # OpenAI means the best token alone, and Triton's clients mean "off"
        request["top_k"] = 1
    return {name: value for name, value in request.items() if value != []}


def _top_count(own: _Translated, chat: bool) -> int | None:
    if own.logprobs is False:
        if own.top_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return None
    # A completion's `logprobs` is the count itself, and 0 still asks for the token's own.
    return own.top_logprobs if chat or own.logprobs is True else own.logprobs


def _guide(response_format: Json) -> Json:
    kind, details = response_format.get("type"), response_format.get("json_schema")
    if kind == "text":
        return {}
    if kind == "json_object":
        return {_GUIDE_TYPE: "json"}
    if kind != "json_schema":
        problem = f"its type must be text, json_object or json_schema; got {quoted(kind)}"
        raise RequestError("response_format", problem)
    if not (isinstance(details, dict) and "schema" in details):
        raise RequestError("response_format", "the type json_schema needs a schema")
    return {_GUIDE_TYPE: kind, _GUIDE: json.dumps(details["schema"])}


def _chat_prompt(fields: Json, own: _Translated) -> Json:
    messages, tools = fields.pop("messages", None), fields.pop("tools", None)
    if not isinstance(messages, list):
        raise RequestError("messages", "is required, as a list")
    has_tools = bool(tools) and own.tool_choice != "none"
    prompt = {"messages": json.dumps(messages), "fill_context": True}
    prompt |= {"return_events": True, "has_tools": has_tools}
    if has_tools:
        prompt["tools"] = json.dumps(tools)
        prompt |= {} if own.parallel_tool_calls else {"parallel_tool_calls": False}
    if own.tool_choice not in ("auto", "none"):
        prompt["tool_choice"] = own.tool_choice

    variables = {name: fields.pop(name) for name in _TEMPLATE_VARIABLES if name in fields}
    if "reasoning_effort" in variables:
        variables["enable_thinking"] = variables["reasoning_effort"] != "none"
    given = fields.pop("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise RequestError("chat_template_kwargs", "must be a JSON object")
    if variables or given:
        prompt["chat_template_kwargs"] = json.dumps(variables | given)
    return prompt


def _plain_prompts(fields: Json, own: _Translated, top_count: int | None) -> list[Json]:
    if own.tool_choice not in ("auto", "none"):
        raise RequestError("tool_choice", "is not a field of this route")
    given, echo = fields.pop("prompt", None), bool(fields.pop("echo", False))
    common = {"exclude_input_in_output": not echo}
    if echo and (top_count is not None or fields.get("max_tokens") == 0):
        common["prompt_logprobs"] = True
    prompts = given if given and isinstance(given, list) and not _is_ids(given) else [given]
    _check_answer_count(len(prompts))
    for each in prompts:
        if not (isinstance(each, str) or _is_ids(each)):
            problem = (
                f"must be a text, a list of token ids, or a list of either; got {quoted(each)}"
            )
            raise RequestError("prompt", problem)
    return [
        common | {"text_input" if isinstance(one, str) else "input_ids": one} for one in prompts
    ]


def _is_ids(prompt: Any) -> bool:
    return bool(prompt) and isinstance(prompt, list) and all(isinstance(one, int) for one in prompt)
