"""Follows an answer's text, and says where it must be verified losslessly."""

from draftgate.text.dialects import Dialect
from draftgate.text.events import Parser
from draftgate.text.streaming import PhraseMatcher
from draftgate.verify.schedule import DICTATED

# After these a model starts its real answer or its action, long after its first tokens.
_REARM_MARKERS = ("</think>", "<tool_call>")


class Guard:
    def __init__(
        self, dialect: Dialect, opening: str, rearm_on: tuple[str, ...], strict_calls: bool
    ) -> None:
        """`opening` is the prompt's part of this turn."""
        self.parser = Parser(dialect, tells_calls=False, opening=opening)
        own = dialect.thinking[1], dialect.opener
        self.rearm_on = list(dict.fromkeys(_REARM_MARKERS + own + rearm_on))
        self.since_armed = 0  # SecureSD's j, for the latest token
        self.thought_tokens = 0
        self._strict_calls = strict_calls
        # A matcher each: in a shared one, a client's `<` would swallow the start of `<tool_call>`.
        # And two for each marker, since a special token is spelt for some readers and not for others.
        self._matchers = [(PhraseMatcher([one]), PhraseMatcher([one])) for one in self.rearm_on]
        for marker, pair in zip(self.rearm_on, self._matchers, strict=True):
            for matcher in pair:
                matcher.push(opening[-len(marker) :])

    @property
    def in_call(self) -> bool:
        return self._strict_calls and self.parser.in_call

    def take(self, piece: str, spelling: str, is_marker: bool, counted: int) -> bool:
        """One token: its text, and its spelling if it is special. Returns whether it re-armed."""
        ended = self.parser.calls_ended
        self.thought_tokens += self.parser.thinking
        self.parser.push(spelling if is_marker else piece)
        marked = [
            shown.push(piece)[1] | spelt.push(piece + spelling)[1]
            for shown, spelt in self._matchers
        ]
        rearmed = any(marked) or (self._strict_calls and self.parser.calls_ended > ended)
        self.since_armed = 0 if rearmed or counted == DICTATED else self.since_armed + counted
        return rearmed
