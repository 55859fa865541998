"""Triton's responses, as OpenAI's chunks or as its one whole reply."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from draftgate.openai.bodies import Call

Json = dict[str, Any]

_FIELDS = {"text": "content", "reasoning": "reasoning_content"}


class Reply:
    def __init__(
        self, call: Call, model: str, request_id: str, spell: Callable[[int], str]
    ) -> None:
        self._call, self._spell = call, spell
        prefix = "chatcmpl" if call.chat else "cmpl"
        self._header = {"id": f"{prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._prompt_tokens = self._tokens = self._calls_sent = self._offset = 0
        self._opened = False

    def chunks(self, event: Json) -> list[Json]:
        said, choice = self._advance(event)
        if self._call.chat:
            choice["delta"] = said if self._opened else {"role": "assistant"} | said
        else:
            choice["text"] = event["text_output"]
        self._opened = True
        kind = "chat.completion.chunk" if self._call.chat else "text_completion"
        chunks = [self._header | {"object": kind, "choices": [choice]} | _receipt(event)]
        if choice["finish_reason"] and self._call.usage_in_stream:
            chunks.append(self._header | {"object": kind, "choices": [], "usage": self._usage()})
        return chunks

    def whole(self, event: Json) -> Json:
        said, choice = self._advance(event)
        if self._call.chat:
            choice["message"] = {"role": "assistant"} | said
            for call in said.get("tool_calls", []):
                del call["index"]
                choice["message"]["content"] = said["content"].strip() or None
        else:
            choice["text"] = event["text_output"]
        kind = "chat.completion" if self._call.chat else "text_completion"
        return (
            self._header
            | {"object": kind, "choices": [choice], "usage": self._usage()}
            | _receipt(event)
        )

    def _advance(self, event: Json) -> tuple[Json, Json]:
        """What a chat's message gains, and the rest of the choice."""
        self._prompt_tokens = event["num_input_tokens"]
        self._tokens += event["num_output_tokens"]
        said, reason = (
            self._said(event.get("receipt", {}).get("events", [])),
            event.get("finish_reason"),
        )
        if reason == "stop" and self._calls_sent:
            reason = "tool_calls"
        elif reason in ("timeout", "cancelled"):  # OpenAI's only word for an answer cut short
            reason = "length"
        return said, {"index": 0, "finish_reason": reason, "logprobs": self._log_probs(event)}

    def _said(self, events: list[Json]) -> Json:
        said: Json = {"content": ""}
        for kind, text in ((each["kind"], each["text"]) for each in events):
            if kind in _FIELDS:
                said[_FIELDS[kind]] = said.get(_FIELDS[kind], "") + text
                continue
            calls = said.setdefault("tool_calls", [])
            self._calls_sent += kind == "call"
            if kind == "call" or not calls:
                calls.append({"index": self._calls_sent - 1, "function": {"arguments": ""}})
            if kind == "call":
                calls[-1] |= {"id": _call_id(), "type": "function"}
            function = calls[-1]["function"]
            function |= (
                {"name": text} if kind == "call" else {"arguments": function["arguments"] + text}
            )
        return said

    def _log_probs(self, event: Json) -> Json | None:
        if not self._call.request["return_log_probs"]:
            return None
        values = event.get("output_log_probs", [])
        ids = event["output_ids"][
            len(event["output_ids"]) - len(values) :
        ]  # not an echoed prompt's
        tokens = list(map(self._spell, ids))
        if self._call.chat:
            return {
                "content": [
                    {"token": token, "logprob": value, "bytes": _bytes(token), "top_logprobs": []}
                    for token, value in zip(tokens, values, strict=True)
                ]
            }
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "text_offset": offsets,
            "top_logprobs": None,
        }

    def _usage(self) -> Json:
        prompt, output = self._prompt_tokens, self._tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }


def _call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _bytes(token: str) -> list[int] | None:
    return None if "\ufffd" in token else list(token.encode())  # a part of a character


def _receipt(event: Json) -> Json:
    if "finish_reason" not in event:
        return {}
    totals = "finish_reason", "acceptance_rate", "total_draft_tokens", "total_accepted_draft_tokens"
    receipt = {name: value for name, value in event["receipt"].items() if name != "events"}
    return {"receipt": receipt | {name: event[name] for name in totals}}
