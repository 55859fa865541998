"""How each family of models writes its thinking and its tool calls. To add one, list it here."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Dialect:
    name: str
    sign: str  # a pattern that finds it in a chat template
    opener: str  # of a call, or of a list of calls
    closer: str = ""
    bare: bool = False  # an answer that is a JSON call needs no opener
    # What may stand between a call's name and its arguments, where the name is not inside the JSON.
    separators: tuple[str, ...] = ()
    thinking: tuple[str, str] = ("<think>", "</think>")
    arguments: str = "arguments"  # their key in a call

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, "{") if self.bare else (self.opener,)

    @property
    def markers(self) -> frozenset[str]:
        return frozenset({self.opener, self.closer, *self.separators, *self.thinking} - {""})

    @cached_property
    def first_characters(self) -> frozenset[str]:
        """Those that can begin a marker or a call."""
        return frozenset(each[0] for each in (*self.markers, *self.openers))

    def spell_call(self, name: Any, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return call if self.bare else f"{self.opener}[{call}]{self.closer}"

    def may_open_a_call(self, text: str) -> bool:
        """For one token's text, whatever came before it."""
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
# The template takes tools, in a form that is none of the above. Its calls cannot be found.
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
    """It finds where a turn begins, in a template whose markers are not special tokens."""
    if not tokenizer.chat_template:
        return ""
    chat = [{"role": "user", "content": _QUESTION}]
    try:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    except Exception:  # a template may raise anything, and requests will hear of it
        return ""
    after = text.partition(_QUESTION)[2]
    return after.partition(dialect.thinking[0])[0].strip()
