"""Triton's responses, as OpenAI's chunks or as its one whole reply."""

import time
from collections.abc import Callable
from typing import Any

from draftgate.openai.bodies import Call
from draftgate.openai.tool_calls import ToolCallReader

Json = dict[str, Any]


class Reply:
    def __init__(
        self, call: Call, model: str, request_id: str, spell: Callable[[int], str]
    ) -> None:
        self._call, self._spell = call, spell
        prefix = "chatcmpl" if call.chat else "cmpl"
        self._header = {"id": f"{prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._tools = ToolCallReader() if call.parses_tools else None
        self._prompt_tokens = self._tokens = self._calls_sent = self._offset = 0
        self._opened = False

    def chunks(self, event: Json) -> list[Json]:
        text, calls, choice = self._advance(event)
        if self._call.chat:
            choice["delta"] = (
                {"content": text} if self._opened else {"role": "assistant", "content": text}
            )
            if calls:
                choice["delta"]["tool_calls"] = calls
        else:
            choice["text"] = text
        self._opened = True
        kind = "chat.completion.chunk" if self._call.chat else "text_completion"
        chunks = [self._header | {"object": kind, "choices": [choice]} | _receipt(event)]
        if choice["finish_reason"] and self._call.usage_in_stream:
            chunks.append(self._header | {"object": kind, "choices": [], "usage": self._usage()})
        return chunks

    def whole(self, event: Json) -> Json:
        text, calls, choice = self._advance(event)
        if self._call.chat:
            choice["message"] = {"role": "assistant", "content": text}
            if calls:
                plain = [
                    {key: value for key, value in call.items() if key != "index"} for call in calls
                ]
                choice["message"] |= {"content": text.strip() or None, "tool_calls": plain}
        else:
            choice["text"] = text
        kind = "chat.completion" if self._call.chat else "text_completion"
        return (
            self._header
            | {"object": kind, "choices": [choice], "usage": self._usage()}
            | _receipt(event)
        )

    def _advance(self, event: Json) -> tuple[str, list[Json], Json]:
        """The new text, the new tool calls, and the rest of the choice."""
        self._prompt_tokens = event["num_input_tokens"]
        self._tokens += event["num_output_tokens"]
        text, reason, calls = event["text_output"], event.get("finish_reason"), []
        if self._tools:
            text = self._tools.push(text) + (self._tools.finish() if reason else "")
            calls = [call | {"index": index} for index, call in enumerate(self._tools.calls)][
                self._calls_sent :
            ]
            self._calls_sent += len(calls)
        if reason == "stop" and self._calls_sent:
            reason = "tool_calls"
        elif reason in ("timeout", "cancelled"):  # OpenAI's only word for an answer cut short
            reason = "length"
        return (
            text,
            calls,
            {"index": 0, "finish_reason": reason, "logprobs": self._log_probs(event)},
        )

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


def _bytes(token: str) -> list[int] | None:
    return None if "\ufffd" in token else list(token.encode())  # a part of a character


def _receipt(event: Json) -> Json:
    if "receipt" not in event:
        return {}
    totals = "finish_reason", "acceptance_rate", "total_draft_tokens", "total_accepted_draft_tokens"
    return {"receipt": event["receipt"] | {name: event[name] for name in totals}}
