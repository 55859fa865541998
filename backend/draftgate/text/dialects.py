"""Dialects: how each model family marks its thinking and its tool calls."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Dialect:
    name: str
    sign: str  # a regular expression that recognises the dialect in a chat template
    opener: str  # the marker that opens a call, or a list of calls
    closer: str = ""
    bare: bool = False  # an answer that is a JSON call needs no opener
    # What may stand between a call's name and its arguments, where the name is not inside the JSON.
    separators: tuple[str, ...] = ()
    thinking: tuple[str, str] = ("<think>", "</think>")
    arguments: str = "arguments"  # the JSON key of a call's arguments

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, "{") if self.bare else (self.opener,)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset({self.opener, self.closer, *self.separators, *self.thinking} - {""})

    @cached_property
    def first_characters(self) -> frozenset[str]:
        """The characters that can begin a marker or a call."""
        return frozenset(each[0] for each in (*self.markers, *self.openers))

    def spell_call(self, name: Any, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return call if self.bare else f"{self.opener}[{call}]{self.closer}"

    def may_open_a_call(self, text: str) -> bool:
        """Whether a token with this text contains an opener, or ends with the start of one."""
        return any(
            opener in text or text.endswith(tuple(opener[:end] for end in range(1, len(opener))))
            for opener in self.openers
            if opener[0] in text
        )


HERMES = Dialect("hermes", "<tool_call>", "<tool_call>", "</tool_call>")
_ALL = (
    HERMES,
    Dialect(
        "mistral",
        r"\[TOOL_CALLS\]",
        "[TOOL_CALLS]",
        separators=("[CALL_ID]", "[ARGS]"),
        thinking=("[THINK]", "[/THINK]"),
    ),
    Dialect(
        "llama3",
        r'(?s)<\|python_tag\|>|\A(?=.*ipython).*"parameters": ',
        "<|python_tag|>",
        bare=True,
        arguments="parameters",
    ),
)
DIALECTS = {each.name: each for each in _ALL}
# For a template that takes tools in none of these forms. Such a model's calls cannot be recognised.
UNKNOWN = replace(HERMES, name="unknown")
_QUESTION = "Which way is north?"


def template_source(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template


def takes_tools(template: str) -> bool:
    return bool(re.search(r"\{[{%][^}]*\btools\b", template))


def dialect_of(template: str, name: str = "auto") -> Dialect:
    if name != "auto":
        return DIALECTS[name]
    found = (each for each in _ALL if re.search(each.sign, template))
    return next(found, UNKNOWN if takes_tools(template) or "tool_calls" in template else HERMES)


def generation_prompt_of(tokenizer: Any, dialect: Dialect) -> str:
    """The text that the template puts between a user's message and the answer, before any thought."""
    if not tokenizer.chat_template:
        return ""
    chat = [{"role": "user", "content": _QUESTION}]
    try:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    except Exception:  # a template may raise anything; each request will report the error
        return ""
    after = text.partition(_QUESTION)[2]
    return after.partition(dialect.thinking[0])[0].strip()
