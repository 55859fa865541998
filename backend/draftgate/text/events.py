"""Parses an answer into text, reasoning and tool calls. The guard and all ports use this one parser."""

from collections import deque
from itertools import groupby, takewhile
from operator import attrgetter

from draftgate.text.calls import CallReader, Event
from draftgate.text.dialects import Dialect
from draftgate.text.streaming import Vocabulary

_PREFIX_CHARACTERS = 256  # the most characters of the prompt that each answer's parser reads


class AnswerParser:
    """An incremental parser. Its events depend on the text, and never on how the text was chunked."""

    def __init__(self, dialect: Dialect, report_calls: bool, answer_prefix: str = "") -> None:
        """`answer_prefix` comes from `answer_prefix_of`. Without `report_calls`, calls stay text."""
        self._dialect, self._report_calls = dialect, False
        self._events: list[Event] = []
        self._held = ""  # text that is withheld because it may be the start of a marker
        self._blank: list[str] = []  # leading white space, which is dropped if a marker follows
        self._fresh = True  # only white space has come since the start, a thought or a call
        self._trimming = False  # that white space is to be dropped
        self._reader: CallReader | None = None
        self._call_text: list[str] | None = None  # a reported call's text, in case it is no call
        self._unclosed = self._drops_closer = False
        self._mid_text_thought = False  # inside a thought that began mid-answer, which stays text
        self._prompt_held = 0  # withheld characters from the prompt, which are never emitted
        self.calls_ended = 0
        self.answering = False  # the answer has text or a call outside a thought

        begin, end = dialect.thinking
        self.thinking = answer_prefix.rfind(begin) > answer_prefix.rfind(end)
        self._trimming = self.thinking and not answer_prefix.rpartition(begin)[2].strip()
        answer_prefix = answer_prefix.rpartition(begin if self.thinking else end)[2]
        called, first = answer_prefix.rfind(dialect.opener), len(answer_prefix) - _PREFIX_CHARACTERS
        if 0 <= called < first and not self.thinking:  # too far back to parse, so assume it is open
            self._unclosed = not dialect.closer or dialect.closer not in answer_prefix[called:]
        self.push(answer_prefix[max(0, called, first) :])
        self._report_calls, self._prompt_held, self._blank = report_calls, len(self._held), []
        self._fresh, self.answering = not self._reader, bool(self._reader)

    @property
    def in_call(self) -> bool:
        """True from an opener's first character until the call ends, or else until the closer."""
        held = self._held
        answer_prefix = held and not self.thinking and self._dialect.opener.startswith(held)
        return bool(self._reader or self._unclosed or answer_prefix)

    @property
    def in_prose(self) -> bool:
        """Whether it is in mid-text, where only the dialect's `first_characters` change its state."""
        settled = self.answering or self.thinking
        return settled and not (self._reader or self._held or self._fresh or self._prompt_held)

    def push(self, text: str) -> list[Event]:
        if text and self.in_prose and self._dialect.first_characters.isdisjoint(text):
            return [Event("reasoning" if self.thinking else "text", text)]
        for character in text:
            self._read(character)
        return self._drain_events()

    def finish(self) -> list[Event]:
        if self._reader:
            self._end_call()
        held, self._held = self._held, ""
        if not (self._drops_closer and self._dialect.closer.startswith(held)):
            self._emit(held)
        self._events += [Event("text", each) for each in self._blank]
        return self._drain_events()

    def _read(self, character: str) -> None:
        if self._reader:
            self._read_call(self._reader, character)
            return
        markers, held = self._expected_markers(), self._held + character
        while held and not any(each.startswith(held) for each in markers):
            self._emit(held[0])
            markers, held = self._expected_markers(), held[1:]
        self._held = "" if held in markers else held
        if held in markers:
            self._on_marker(held)

    def _expected_markers(self) -> tuple[str, ...]:
        dialect = self._dialect
        if self.thinking:
            return dialect.thinking[1:]
        closers = (dialect.closer,) if self._unclosed and dialect.closer else ()
        return (*dialect.openers, *closers, *dialect.thinking[: 1 + self._mid_text_thought])

    def _on_marker(self, marker: str) -> None:
        dialect = self._dialect
        mid_answer = self.answering and not (self._fresh or self.thinking)
        if marker in dialect.thinking and (mid_answer or self._mid_text_thought):
            self._mid_text_thought = marker == dialect.thinking[0]
            self._emit(marker)
        elif marker in dialect.thinking:
            self.thinking = marker == dialect.thinking[0]
            self._fresh, self._trimming, self._blank, self._prompt_held = True, True, [], 0
        elif marker == dialect.closer:
            if not self._drops_closer:
                self._emit(marker)
            self._unclosed = self._drops_closer = False
            self._prompt_held = 0
            self.calls_ended += 1
        else:
            self._begin_call(marker)

    def _begin_call(self, opener: str) -> None:
        bare = opener != self._dialect.opener
        # JSON in the middle of prose is a quotation. It is verified strictly, but not reported as a call.
        reported = self._report_calls and not self._mid_text_thought and (self._fresh or not bare)
        self._call_text = [opener] if reported else None
        emit = self._events.append if reported else lambda event: None
        self._reader = CallReader(self._dialect, bare, emit)
        self._unclosed, self._drops_closer = self._unclosed or not bare, False
        self.answering = True
        if not reported:
            self._emit(opener)
        if bare:
            self._reader.push(opener)

    def _read_call(self, reader: CallReader, character: str) -> None:
        more = reader.push(character)
        if not reader.unread:
            if self._call_text is None:
                self._emit(character)
            elif not reader.announced:
                self._call_text.append(character)
        if not more:
            self._end_call()
            if reader.unread:
                self._read(character)

    def _end_call(self) -> None:
        reader, text, self._reader = self._reader, self._call_text, None
        assert reader is not None
        if reader.announced and not self._dialect.closer:
            self._unclosed = False
            self.calls_ended += 1
        if text is not None and reader.announced:
            self._drops_closer = bool(self._dialect.closer)
            self._fresh, self._trimming, self._blank, self._prompt_held = True, True, [], 0
        elif text is not None:
            self._emit("".join(text))

    def _emit(self, text: str) -> None:
        for character in text:
            if self._prompt_held:
                self._prompt_held -= 1
            elif self._fresh and (character.isspace() or (character == ";" and self.calls_ended)):
                self._blank += [] if self._trimming else [character]
            else:
                said = "".join([*self._blank, character])
                self._events.append(Event("reasoning" if self.thinking else "text", said))
                self._fresh, self._blank = False, []
                self.answering |= not self.thinking

    def _drain_events(self) -> list[Event]:
        events = joined(self._events)
        self._events.clear()
        return events


def joined(events: list[Event]) -> list[Event]:
    """Merges each run of text, reasoning or arguments events into one event."""
    result: list[Event] = []
    for kind, group in groupby(events, attrgetter("kind")):
        run = list(group)
        result += run if kind == "call" else [Event(kind, "".join(each.text for each in run))]
    return result


def answer_prefix_of(prompt: list[int], vocabulary: Vocabulary) -> str:
    """The start of the answer that the prompt already holds, such as a template's `<think>`."""
    markers = vocabulary.marker_tokens

    def in_turn(token: int) -> bool:
        return token in markers or token not in vocabulary.special

    tokens = list(takewhile(in_turn, reversed(prompt)))[::-1]
    text = "".join(
        "".join(map(markers.__getitem__, run)) if marked else vocabulary.decode(list(run))
        for marked, run in groupby(tokens, markers.__contains__)
    )
    return (
        text.rpartition(vocabulary.generation_prompt)[2] if vocabulary.generation_prompt else text
    )


class ClientParser:
    """Parses the text that the client sees, which lags while a stop word might still match."""

    def __init__(self, parser: AnswerParser) -> None:
        self._parser = parser
        self._shown = 0  # characters
        self._markers: deque[tuple[int, str]] = deque()  # (characters before it, special token)

    def mark(self, marker: str, held: int) -> None:
        """Queues a marker that the text omits, to be parsed after the next `held` characters."""
        self._markers.append((self._shown + held, marker))

    def push(self, text: str) -> list[Event]:
        if not self._markers:
            self._shown += len(text)
            return self._parser.push(text)
        parts, end = [], self._shown + len(text)
        while self._markers and self._markers[0][0] <= end:
            at, marker = self._markers.popleft()
            parts += [text[: at - self._shown], marker]
            text, self._shown = text[at - self._shown :], at
        self._shown = end
        return self._parser.push("".join([*parts, text]))

    def finish(self, text: str) -> list[Event]:
        return self.push(text) + self._parser.finish()
