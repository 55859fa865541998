"""Compiles grammars with llguidance, and tracks each answer's state in its grammar."""

from typing import Any, Self

import numpy as np

from draftgate.base.errors import RequestError, require_extra
from draftgate.text.bitmask import Bitmask, bitmask_of, every_token
from draftgate.text.pieces import DUMMY_PREFIX
from draftgate.text.streaming import Vocabulary

_ERROR_CHARACTERS = 300
_MAX_BRANCHES = 4096  # the parser's items at one place; an optional property takes four
_MAX_FORCED_BYTES = 200_000  # over all of a request's answers, each of which parses them
# A lexer state takes about 2 kB. A request's answers divide the states, but each gets a minimum.
_LEXER_STATES, _LEAST_LEXER_STATES = 250_000, 8192
# Maps llguidance's error text for each of its limits to our message.
_CAUSES = {
    "NoExtensionBias": "no text fits it",
    "Current row has": f"more than {_MAX_BRANCHES} alternatives could come next at one place",
    "Too many items": "one token takes more than the limit of 50000 parser steps",
    "symbols.len()": "it expands to more than the limit of 65000 rules",
    "too many states": f"its patterns take more than the limit of {_LEXER_STATES} states, "
    "which a request's answers share",
    "too many expressions": "one token takes more than the limit of 200000 steps of its patterns",
    "fuel exhausted": "its patterns take more than the limit of 1000000 steps to compile",
    "lexer configuration": "its patterns take more than the limit of 1000000 steps to compile",
    "schema too large": "it expands to more than the limit of 50000 subschemas",
}


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Building it takes about a second for 100,000 tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        require_extra("engine", "llguidance")
        import llguidance

        self._vocabulary, tokens = vocabulary, _Tokens(vocabulary)
        self._tokenizer = tokens.own = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(tokens), eos_token=tokens.end_ids
        )

    def compile(self, source: str, field: str, answers: int = 1) -> "Grammar":
        """`source` is in llguidance's own format. Raises RequestError, which names `field`.

        Each of the request's `answers` will hold a copy of the grammar, so they share its limits.
        """
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            max_items_in_row=_MAX_BRANCHES,
            max_lexer_states=max(_LEXER_STATES // answers, _LEAST_LEXER_STATES),
            verbose_errors=False,
        )
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        # Some faults show only in use, such as a rule that cannot be rolled back.
        matcher.compute_bitmask()
        forced = len(matcher.compute_ff_bytes())
        matcher.rollback(0)
        grammar = Grammar(matcher, self._vocabulary, field)
        if matcher.is_error():
            raise grammar.failure()
        if forced * answers > _MAX_FORCED_BYTES:
            raise grammar.refusal(
                f"it dictates {forced} bytes of each answer, and the limit is "
                f"{_MAX_FORCED_BYTES} for a request's answers together"
            )
        return grammar


class Grammar:
    """One answer's state in a grammar. It can advance through drafts, and roll them back."""

    def __init__(self, matcher: Any, vocabulary: Vocabulary, field: str) -> None:
        self._matcher, self._vocabulary, self._field = matcher, vocabulary, field
        self._ahead: list[int] = []
        self._forced: list[int] = []  # cached, since recomputing it costs its length each time
        self._everything = every_token(vocabulary.size)
        # Past the grammar's end only one token is allowed, so that no draft step is spent there.
        self._past_the_end = bitmask_of([min(vocabulary.eos_ids, default=0)], vocabulary.size)

    @property
    def complete(self) -> bool:
        return not self._ahead and self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._vocabulary, self._field)

    def mask(self, drafts: list[int]) -> Bitmask:
        if self.allows(drafts) < len(drafts) or self._matcher.is_stopped():
            return self._past_the_end
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._everything))
        return words & self._everything

    def forced(self) -> list[int]:
        if not self._forced:
            self.allows([])
            self._forced = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return self._forced

    def allows(self, drafts: list[int]) -> int:
        """Advances through the drafts that fit the grammar, and returns how many did."""
        matcher, ahead = self._matcher, self._ahead
        pairs = enumerate(zip(ahead, drafts, strict=False))
        kept = next((at for at, (old, new) in pairs if old != new), min(len(ahead), len(drafts)))
        if kept < len(ahead):
            matcher.rollback(len(ahead) - kept)
            del ahead[kept:]
        for token in drafts[kept:]:
            if matcher.is_stopped() or not matcher.try_consume_tokens([token]):
                break
            ahead.append(token)
        return len(ahead)

    def take(self, token: int) -> bool:
        """Advances past a committed token. Returns False if the grammar does not allow it."""
        if self._ahead[:1] != [token] and not self.allows([token]):
            return False
        del self._ahead[0]
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        return True

    def failure(self) -> RequestError:
        first, *rest = self._matcher.get_error().split("\n")
        # The other lines quote the source, but for a regex one of them gives the reason.
        reasons = [each.removeprefix("error:") for each in rest if each.startswith("error:")]
        cause = "".join([first, *reasons]) or "NoExtensionBias"
        if known := next((ours for theirs, ours in _CAUSES.items() if theirs in cause), None):
            return self.refusal(known)
        if len(cause) > _ERROR_CHARACTERS:  # keep both ends, since the reason comes last
            cause = f"{cause[: _ERROR_CHARACTERS // 2]}...{cause[-_ERROR_CHARACTERS // 2 :]}"
        return self.refusal(cause)

    def refusal(self, cause: str) -> RequestError:
        return RequestError(self._field, f"cannot be enforced: {cause}")


class _Tokens:
    """A vocabulary, as `llguidance.TokenizerWrapper` reads one."""

    bos_token_id = None
    own: Any = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # llguidance needs an end token, so one is added after the model's own ids.
        special = vocabulary.special | {vocabulary.size: "<end>"}
        self.end_ids = sorted(vocabulary.eos_ids) or [vocabulary.size]
        self.eos_token_id, self.special_token_ids = self.end_ids[0], list(special)
        self.tokens = [*vocabulary.pieces, b""]
        for token, spelling in special.items():
            self.tokens[token] = spelling.encode()

    def __call__(self, forced: bytes) -> list[int]:
        """Tokenizes forced text. If that would give a control token, uses plain tokens instead."""
        encode, text = self._vocabulary.encode, forced.decode()
        ids = encode(DUMMY_PREFIX + text)[len(encode(DUMMY_PREFIX)) :]
        if b"".join(self._vocabulary.pieces[each] for each in ids) == forced:
            return ids
        return self.own.greedy_tokenize(text) if self.own else []
