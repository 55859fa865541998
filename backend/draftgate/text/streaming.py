"""Tokens to text as they arrive. Every call costs the same, however long the output has grown."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from draftgate.text.dialects import HERMES, Dialect
from draftgate.text.pieces import PieceIndex

_INCOMPLETE = "\ufffd"
_CHARACTER_TOKENS = 4  # UTF-8 spends at most four bytes, and so four tokens, on a character
_LONGEST_WINDOW = 32


@dataclass(frozen=True)
class Vocabulary:
    """What the engine needs of a tokenizer."""

    size: int
    eos_ids: frozenset[int]
    special: dict[int, str]  # tokens that are left out of the text, and how they are spelt
    decode: Callable[[list[int]], str]  # leaves those out
    dialect: Dialect = HERMES
    thinks: bool = False  # an answer may begin with a thought
    encode: Callable[[str], list[int]] = lambda text: []  # adds no special token
    spell: Callable[[int], bytes] | None = None  # needed where a token can be a part of a character
    handover: str = ""  # what its template writes between the user's text and the answer

    def piece(self, token: int) -> bytes:
        return self.spell(token) if self.spell else self.decode([token]).encode()

    @cached_property
    def pieces(self) -> list[bytes]:
        return list(map(self.piece, range(self.size)))

    @cached_property
    def index(self) -> PieceIndex:
        return PieceIndex(self.pieces)

    @cached_property
    def marker_tokens(self) -> dict[int, str]:
        """The special tokens that mean something in the dialect."""
        markers = self.dialect.markers
        return {token: text for token, text in self.special.items() if text in markers}

    @cached_property
    def call_openers(self) -> list[int]:
        """Every token that a tool call could begin with."""
        markers, pieces = self.marker_tokens, enumerate(self.pieces)
        texts = (markers.get(token) or piece.decode(errors="replace") for token, piece in pieces)
        return [token for token, text in enumerate(texts) if self.dialect.may_open_a_call(text)]


class Detokenizer:
    """Decodes each token together with a few before it, since a token alone may lose its leading
    space or be a part of a character. An unfinished character is withheld."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text that were already returned
        tail = [token for token in prompt[-_LONGEST_WINDOW:] if token not in vocabulary.special]
        self._restart_after(tail)

    def push(self, token: int) -> str:
        if token in self._vocabulary.special:
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._sent :]
        self._sent += len(fresh)
        if whole == text:
            self._restart_after(self._window)
        elif len(self._window) >= _LONGEST_WINDOW:
            # No character has ended on a token boundary for a long time. Only the last one can
            # still be completed, so the window moves on without waiting for it.
            fresh += text[self._sent : -1]
            self._window = self._window[-_CHARACTER_TOKENS:]
            self._sent = len(self._vocabulary.decode(self._window)) - 1
        return fresh

    def _restart_after(self, tokens: list[int]) -> None:
        """Keep the shortest tail of `tokens` that is whole characters."""
        self._window, self._sent = [], 0
        for length in range(1, min(len(tokens), _CHARACTER_TOKENS) + 1):
            text = self._vocabulary.decode(tokens[-length:])
            if _INCOMPLETE not in text:
                self._window, self._sent = tokens[-length:], len(text)
                return


class PhraseMatcher:
    """Finds phrases in a stream of text, holding back whatever could be the start of one."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = tuple(phrases)
        self._starts = {one[:end] for one in self._phrases for end in range(1, len(one))}
        self.held = ""

    def push(self, piece: str) -> tuple[str, bool]:
        """The text that is now known to precede any phrase, and whether one was completed."""
        text = self.held + piece
        found = [(at + len(one), at) for one in self._phrases if (at := text.find(one)) >= 0]
        if found:
            self._hold(text[max(found)[0] :])
            return text[: min(found)[1]], True
        return self._hold(text), False

    def _hold(self, text: str) -> str:
        cut = next((at for at in range(len(text)) if text[at:] in self._starts), len(text))
        self.held = text[cut:]
        return text[:cut]
