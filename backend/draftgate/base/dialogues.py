"""The chat that a model is asked to answer, and the reader of users' prompt files and chat logs."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from draftgate.base.datafiles import Record, read_records
from draftgate.base.errors import SetupError, quoted

Message = dict[str, Any]  # in OpenAI's form
Shots = tuple[tuple[str, str], ...]  # worked examples: each a question and its answer

REQUEST_LOG_FORMAT = "request-log"
PROMPT_COLUMN_HELP = "The column or field of the prompts, if its name is not a usual one."
PROMPT_FIELDS = ("prompt", "question", "problem", "turns", "text_input", "text")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_FIELDS = (*PROMPT_FIELDS, "instruction", "input")
# Such as `Customer Message` or `user_query`.
_PROMPT_LIKE = re.compile(r"(\w+[ _-]){0,2}(prompt|question|message|query|request|input|text)")
_ENVELOPES = ("body", "request")  # as in a batch file's line
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Dialogue:
    """A chat that ends with the turn to be answered, or with the start of an answer to be continued."""

    messages: list[Message]
    tools: list[Message] = field(default_factory=list)

    @classmethod
    def asking(
        cls, question: str, system: str | None = None, shots: Shots = (), answer_prefix: str = ""
    ) -> Self:
        turns = [("system", system)] if system else []
        for asked, answered in shots:
            turns += [("user", asked), ("assistant", answered)]
        turns += [("user", question), *([("assistant", answer_prefix)] if answer_prefix else [])]
        return cls([{"role": role, "content": content} for role, content in turns])

    @property
    def question(self) -> str:
        return next(each["content"] for each in reversed(self.messages) if each["role"] == "user")

    @property
    def variables(self) -> dict[str, bool]:
        """The chat template variables that this dialogue needs."""
        return {"continue_final_message": True} if self.messages[-1]["role"] == "assistant" else {}

    @property
    def inputs(self) -> dict[str, str]:
        """The dialogue as Triton's `messages` and `tools` inputs."""
        return {name: json.dumps(value) for name, value in vars(self).items() if value}

    @property
    def text(self) -> str:
        """The dialogue as plain text, for a model that has no chat template."""
        gaps = ["\n" if each["role"] == "assistant" else "\n\n" for each in self.messages[1:-1]]
        gaps = ["", *gaps, "\n\n"]
        return "".join(
            gap + each["content"] for gap, each in zip(gaps, self.messages, strict=False)
        )


SAMPLES = [
    Dialogue.asking(question)
    for question in (
        "A baker makes 48 rolls and sells three quarters of them. How many are left? Show the steps.",
        "Write a Python function that returns the second largest number in a list.",
        "Explain in a short paragraph why the sky is blue.",
        "A train travels 180 km in 2.5 hours. How far does it go in 4 hours at the same speed?",
        "Write a polite email that moves Tuesday's meeting to Thursday at ten.",
        "List five tips for keeping a houseplant alive, with a reason for each.",
        "What is the difference between a process and a thread?",
        "Write a SQL query that finds the three customers with the most orders, and explain it.",
    )
]


def read_dialogues(path: Path, column: str | None = None) -> list[Dialogue]:
    return [dialogue_in(record, column) for record in read_prompt_records(path, column)]


def read_prompt_records(path: Path, column: str | None = None) -> list[Record]:
    if column:
        return read_records(path, [column.strip().lower()])
    records = read_records(path, (*_FIELDS, *_CHAT_FIELDS), resembling=_PROMPT_LIKE)
    if usable := [each for each in records if not _is_logged_without_question(each)]:
        return usable
    raise SetupError(f"{path} is a request log with no prompts; serve with --log-text to keep them")


def _is_logged_without_question(record: Record) -> bool:
    """Whether this is a request log's entry with no usable prompt, such as a refused request."""
    if record.fields.get("format") != REQUEST_LOG_FORMAT:
        return False
    try:
        dialogue_in(record)
    except SetupError:
        return True
    return False


def dialogue_in(record: Record, column: str | None = None) -> Dialogue:
    """Reads one record's chat. A final answer is dropped, so that the last request is asked again."""
    record = _opened(record)
    if str(record.fields.get("role")).strip().lower() == "assistant":
        raise SetupError(f"{record.place} is one turn of a chat; each row must hold a whole chat")
    asked = _decoded(record.get([column.strip().lower()])) if column else _asked(record)
    turns = asked if isinstance(asked, list) else [asked]
    # Only user turns, with no answers between them.
    if all(isinstance(each, str) for each in turns):
        turns = [{"role": "user", "content": "\n\n".join(each.strip() for each in turns)}]
    try:
        messages = list(_messages(turns))
        system = _text(record.fields.get("system") or record.fields.get("instructions")).strip()
        tools = record.fields.get("tools") or record.fields.get("functions") or []
        tools = json.loads(tools) if isinstance(tools, str) and tools.startswith("[") else tools
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{record.place}: {error}") from None
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        tools = []  # a column of the user's own, which happens to have that name
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(each["role"] == "user" and each["content"] for each in messages):
        roles = sorted({each["role"] for each in messages})
        raise SetupError(f"{record.place} has no turn of the user's; its roles are {quoted(roles)}")
    answer_prefix = [{"role": "system", "content": system}] if system else []
    return Dialogue(messages if messages[:1] == answer_prefix else answer_prefix + messages, tools)


def _opened(record: Record) -> Record:
    for name in _ENVELOPES:
        inner = record.fields.get(name)
        if isinstance(inner, dict) and inner.keys() & {*_FIELDS, *_CHAT_FIELDS, *_ENVELOPES}:
            return _opened(
                record._replace(fields={key.lower(): each for key, each in inner.items()})
            )
    return record


def _asked(record: Record) -> Any:
    fields = record.fields
    # Prefer a whole chat to the `prompt` that some data sets repeat beside it.
    for name in _CHAT_FIELDS:
        if isinstance(turns := _decoded(fields.get(name)), list):
            return turns
    if known := [name for name in _FIELDS if not isinstance(fields.get(name, {}), dict)]:
        if known[0] == "instruction" and str(fields.get("input") or "").strip():  # as in Alpaca
            return [record.get(["instruction"]), fields["input"]]
        return _decoded(record.get(known))
    if len(alike := list(filter(_PROMPT_LIKE.fullmatch, fields))) == 1:
        return _decoded(record.get(alike))
    raise SetupError(
        f"{record.place} has no field that is plainly the prompt, among "
        f"{quoted(list(record.fields), 300)}. Name it with --prompt-column"
    )


def _decoded(value: Any) -> Any:
    """Parses a table cell that holds a list of turns as JSON. Returns any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            found = json.loads(value)
        except (ValueError, RecursionError):
            return value
        if found and all(
            isinstance(each, dict) and each.keys() & {"role", "from"} for each in found
        ):
            return found
    return value


def _messages(turns: list[Any]) -> Iterator[Message]:
    for turn in map(_from_response_item, turns):
        role = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
        if not isinstance(role, str):
            raise ValueError(f"a prompt must be text, or turns with a role; got {quoted(turn)}")
        role, content = role.strip().lower(), _text(turn.get("content", turn.get("value")))
        if role == "function_call":  # ShareGPT's role for a tool call, whose content is JSON
            calls = [{"type": "function", "function": json.loads(content)}]
            yield {"role": "assistant", "content": "", "tool_calls": calls}
            continue
        kept = {
            name: turn[name] for name in ("tool_calls", "tool_call_id", "name") if turn.get(name)
        }
        yield {"role": _SHAREGPT_ROLES.get(role, role), "content": content} | kept


def _from_response_item(turn: Any) -> Any:
    """Converts the Responses API's calls and results, which have no role, to chat turns."""
    match turn:
        case {"type": "function_call", "name": name, "arguments": arguments}:
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "content": output}
    return turn


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    texts = [each.get("text") if isinstance(each, dict) else each for each in parts]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("a turn holds something other than text, such as an image")
    return "\n".join(map(str, texts))
