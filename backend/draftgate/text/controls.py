"""Keeps a client's text from being tokenized as control tokens, with which it could forge a turn.

Every character that could begin a control token is masked in the client's text. Any control token that
the template then renders must be the template's own, however the template cuts and joins that text.
"""

import re
import string
from collections.abc import Callable
from itertools import count, pairwise
from typing import Any

from draftgate.base.errors import RequestError, quoted
from draftgate.text.dialects import DIALECTS, template_source

_FIRST_MASK = 0x20000  # masks are rare ideographs, which are printable, so no template escapes them
_MARKERS = frozenset().union(*(each.markers for each in DIALECTS.values()))
_BARRED = re.compile("<[|\uff5c]")
_ROLES = {"system", "developer", "user", "assistant", "tool"}

Chat = list[Any]  # the messages first, and then whatever else the template is given


class ControlTokenEscaper:
    def __init__(self, tokenizer: Any) -> None:
        template, added = template_source(tokenizer), tokenizer.added_tokens_decoder.values()
        special = {each.content for each in added if each.special}
        # Other added tokens count as control tokens only if they look like one, or the template uses them.
        plain = {each.content for each in added if not re.fullmatch(r"[\w\s]*", each.content)}
        spellings = special | {
            each for each in plain if each in template or each in _MARKERS or _BARRED.match(each)
        }
        # A template may build a control token around a role's name.
        words = {each.strip(string.punctuation) for each in spellings}
        self._false_roles = {each for each in words - _ROLES if each not in template}
        self._pattern = _any_of(spellings)
        self._initials = sorted({each[0] for each in spellings})
        # Clients send a model's earlier answers back, with its thinking and tool-call markers in them.
        self._markup = _any_of(_MARKERS - special)

    def pieces(self, chat: Chat, render: Callable[[Chat], str]) -> list[str]:
        """Renders the chat, and splits it inside each control token that came from the client."""
        if false := self._false_roles & {turn["role"] for turn in chat[0]}:
            raise RequestError("messages", f"the role {quoted(min(false))} spells a control token")
        text, written = render(chat), set(repr(chat))
        unused = (each for each in map(chr, count(_FIRST_MASK)) if each not in written)
        masks = dict(zip(self._initials, unused, strict=False))
        hidden = self._masked(chat, str.maketrans(masks))
        if hidden == chat:
            return [text]
        masked = render(hidden)
        if self._pattern.findall(masked) == self._pattern.findall(text):
            return [text]
        text = masked.translate(str.maketrans({mask: each for each, mask in masks.items()}))
        starts = (each.start() for each in re.finditer(f"(?={self._pattern.pattern})", text))
        cuts = [0, *(at + 1 for at in starts if masked[at] != text[at]), len(text)]
        return [text[begin:end] for begin, end in pairwise(cuts)]

    def _masked(self, chat: Chat, table: dict[int, str]) -> Chat:
        def mask(value: Any) -> Any:
            if isinstance(value, dict):
                return {mask(key): mask(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(mask, value))
            return value.translate(table) if isinstance(value, str) else value

        hidden = mask(chat)
        for turn, original in zip(hidden[0], chat[0], strict=True):
            if original["role"] == "assistant":
                parts = re.split(f"({self._markup.pattern})", original["content"])
                parts[::2] = map(mask, parts[::2])
                turn["content"] = "".join(parts)
        return hidden


def _any_of(spellings: set[str] | frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
