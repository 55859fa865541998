"""Converts Triton's responses to the reply of /v1/chat/completions or /v1/completions."""

import time
import uuid
from collections import Counter

from msgspec import Raw

from draftgate.openai.bodies import Json, TranslatedCall
from draftgate.serving import quick_json
from draftgate.serving.signature import RECEIPT_LISTS

_FIELDS = {"text": "content", "reasoning": "reasoning_content"}


class ChoicesWriter:
    """Writes a stream's server-sent events with `part`, or gathers the one whole reply."""

    def __init__(self, call: TranslatedCall, model: str, request_id: str) -> None:
        self._call = call
        prefix = "chatcmpl" if call.chat else "cmpl"
        kind = "chat.completion" + ".chunk" * call.stream if call.chat else "text_completion"
        self._header = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens: dict[int, int] = {}
        self._tokens = 0
        self._calls_sent: Counter[int] = Counter()  # by choice
        self._opened = 0  # how many choices have had their first chunk
        # The choices by index. Each is kept as JSON, where log-probabilities take a tenth of the memory.
        self._gathered: dict[int, Raw] = {}
        self._first_receipt: Json = {}

    def part(self, response: Json) -> str:
        delta, choice = self._advance(response)
        earlier = ""
        if self._call.chat:
            # The official client takes a choice's place in a list from the order of first chunks.
            role, index = {"role": "assistant"}, choice["index"]
            for unopened in range(self._opened, index):
                opening = {"index": unopened, "delta": role, "finish_reason": None}
                earlier += data_line(self._header | {"choices": [opening]})
            choice["delta"] = delta if index < self._opened else role | delta
            self._opened = max(self._opened, index + 1)
        return earlier + data_line(self._header | {"choices": [choice]} | receipt_of(response))

    def ending(self, error: Json | None) -> str:
        last = data_line(error) if error else ""
        if self._call.usage_in_stream and not error:
            last = data_line(self._header | {"choices": [], "usage": self._usage()})
        return f"{last}data: [DONE]\n\n"

    def gather(self, response: Json) -> None:
        delta, choice = self._advance(response)
        if self._call.chat:
            choice["message"] = {"role": "assistant"} | delta
            for call in delta.get("tool_calls", []):
                del call["index"]
                choice["message"]["content"] = delta["content"].strip() or None
        receipt = receipt_of(response)
        if len(self._call.requests) * self._call.answers > 1:
            choice |= receipt
        if choice["index"] == 0:
            self._first_receipt = {"receipt": Raw(quick_json.dumps(receipt["receipt"]))}
        self._gathered[choice["index"]] = Raw(quick_json.dumps(choice))

    def whole(self) -> Json:
        choices = [self._gathered[index] for index in sorted(self._gathered)]
        return self._header | {"choices": choices, "usage": self._usage()} | self._first_receipt

    def _index(self, response: Json) -> int:
        return response["prompt_index"] * self._call.answers + response["sequence_index"]

    def _advance(self, response: Json) -> tuple[Json, Json]:
        """Count a response. Returns what a chat's message gains, and the rest of the choice."""
        index, receipt = self._index(response), response.get("receipt", {})
        self._prompt_tokens[response["prompt_index"]] = response["num_input_tokens"]
        self._tokens += response["num_output_tokens"]
        delta, reason = self._delta(index, receipt.get("events", [])), response.get("finish_reason")
        if reason == "stop" and self._calls_sent[index]:
            reason = "tool_calls"
        choice = {"index": index, "finish_reason": reason, "logprobs": self._log_probs(receipt)}
        return delta, choice | ({} if self._call.chat else {"text": response["text_output"]})

    def _delta(self, index: int, events: list[Json]) -> Json:
        delta: Json = {"content": ""}
        for kind, text in ((each["kind"], each["text"]) for each in events):
            if kind in _FIELDS:
                delta[_FIELDS[kind]] = delta.get(_FIELDS[kind], "") + text
                continue
            calls = delta.setdefault("tool_calls", [])
            self._calls_sent[index] += kind == "call"
            if kind == "call" or not calls:
                calls.append({"index": self._calls_sent[index] - 1, "function": {"arguments": ""}})
            if kind == "call":
                calls[-1] |= {"id": new_id("call"), "type": "function"}
            function = calls[-1]["function"]
            function |= (
                {"name": text} if kind == "call" else {"arguments": function["arguments"] + text}
            )
        return delta

    def _log_probs(self, receipt: Json) -> Json | None:
        if self._call.logprobs is None:
            return None
        entries = receipt.get("prompt_logprobs", []) + receipt["logprobs"]
        if self._call.chat:
            return {
                "content": [
                    _token(each) | {"top_logprobs": list(map(_token, each["top"]))}
                    for each in entries
                ]
            }
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "text_offset": [each["offset"] for each in entries],
            "top_logprobs": list(map(_by_token, entries)) if self._call.logprobs else None,
        }

    def _usage(self) -> Json:
        prompt, output = sum(self._prompt_tokens.values()), self._tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def receipt_of(response: Json) -> Json:
    if "finish_reason" not in response:
        return {}
    totals = "finish_reason", "acceptance_rate", "total_draft_tokens", "total_accepted_draft_tokens"
    facts = {key: value for key, value in response["receipt"].items() if key not in RECEIPT_LISTS}
    return {"receipt": facts | {name: response[name] for name in totals}}


def _token(entry: Json) -> Json:
    return {key: entry[key] for key in ("token", "logprob", "bytes")}


def _by_token(entry: Json) -> Json | None:
    """Map each top token, and the chosen one, to its log-probability. Of two alike, the likelier wins."""
    if entry["logprob"] is None:
        return None
    result: Json = {}
    for each in (*entry["top"], entry):
        result.setdefault(each["token"], each["logprob"])
    return result


def data_line(content: Json) -> str:
    return f"data: {quick_json.dumps(content).decode()}\n\n"
