"""Sends responses on a thread of its own, so that a slow client never holds up a round."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftgate.base.errors import DraftgateError, GenerationError, UnhealthyError
from draftgate.engine.update import Update
from draftgate.serving import wire
from draftgate.serving.chunks import Chunk, ChunkWriter
from draftgate.serving.log_file import LogFile
from draftgate.serving.metrics import Metrics
from draftgate.serving.request_log import LogEntry

_POLL_SECONDS = 0.1
_REMEMBERED_CALLS = 4096

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class ResponseStream:
    # Triton's response sender. It is dropped after the last response, because Triton cannot unload
    # a model while one is alive.
    responder: Any
    entry: LogEntry
    answered: int = 0
    started: bool = False  # the first update chooses the route, which then never changes
    writer: ChunkWriter | None = None  # set if the chunks go straight to the gate


class Sender:
    def __init__(self, metrics: Metrics, log: LogFile, outage: Callable[[], str | None]) -> None:
        """While `outage` returns a reason, open streams fail with that reason, so no client hangs."""
        self._metrics, self._request_log, self._outage = metrics, log, outage
        self._changed = threading.Condition()  # guards the next four attributes
        self._waiting: dict[tuple[ResponseStream, int], Update] = {}
        self._cancellers: dict[ResponseStream, Callable[[], None]] = {}
        self._abandoned: dict[str, None] = {}  # call ids, oldest first
        self._closing = False
        self._writers: dict[str, ChunkWriter] = {}  # by channel
        self._endings: dict[str | None, deque[tuple[ResponseStream, Update]]] = defaultdict(deque)
        self._thread = threading.Thread(target=self._run, name="draftgate-sender", daemon=True)
        self._thread.start()

    def deliver(self, stream: ResponseStream, update: Update) -> None:
        """When sending falls behind, an answer's waiting updates merge into one response."""
        with self._changed:
            if not self._waiting:
                self._changed.notify()
            if (earlier := self._waiting.setdefault((stream, update.index), update)) is not update:
                earlier.absorb(update)

    def watch(self, stream: ResponseStream, cancel: Callable[[], None]) -> None:
        """Call `cancel` if Triton reports that the client has gone, and once the stream is closed."""
        with self._changed:
            self._cancellers[stream] = cancel

    def abandon(self, call_id: str) -> None:
        """Cancel a call's requests. The id is remembered, since some may not have arrived yet."""
        with self._changed:
            self._abandoned[call_id] = None
            if len(self._abandoned) > _REMEMBERED_CALLS:
                del self._abandoned[next(iter(self._abandoned))]

    @property
    def open_streams(self) -> int:
        with self._changed:
            return sum(each.responder is not None for each in self._cancellers)

    def close(self) -> None:
        """Return once every delivered update has been sent."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for writer in self._writers.values():
            writer.close()

    def _run(self) -> None:
        closing, next_poll = False, 0.0
        while not closing:
            with self._changed:
                if not self._endings:
                    self._changed.wait_for(lambda: self._waiting or self._closing, _POLL_SECONDS)
                waiting, self._waiting, closing = self._waiting, {}, self._closing
            self._send_all(waiting)
            closing = closing and not self._endings
            if closing or time.monotonic() >= next_poll:
                self._poll("the model was unloaded" if closing else self._outage())
                next_poll = time.monotonic() + _POLL_SECONDS

    def _send_all(self, waiting: dict[tuple[ResponseStream, int], Update]) -> None:
        """Write each gate's chunks at once, and then send the responses that go through Triton."""
        chunks: dict[ChunkWriter, list[tuple[ResponseStream, Update]]] = defaultdict(list)
        responses = []
        for (stream, _), update in waiting.items():
            if not stream.started:
                stream.started = True
                stream.writer = self._writer_to(stream.entry.caller.envelope.channel)
            if update.final:
                self._endings[stream.entry.key].append((stream, update))
            elif stream.writer and stream.responder is not None:
                chunks[stream.writer].append((stream, update))
            else:
                responses.append((stream, update))
        # An answer's last response can be huge, so each key sends only one in each pass.
        for key, endings in list(self._endings.items()):
            responses.append(endings.popleft())
            if not endings:
                del self._endings[key]
        for writer, updates in chunks.items():
            self._write(writer, updates)
        for stream, update in responses:
            self._send(stream, update)

    def _writer_to(self, channel: str) -> ChunkWriter | None:
        """Return None for a request that did not come through a gate on this machine."""
        if channel and (channel not in self._writers or self._writers[channel].closed):
            self._writers.pop(channel, None)
            with suppress(OSError):
                self._writers[channel] = ChunkWriter(channel)
        return self._writers.get(channel)

    def _write(self, writer: ChunkWriter, updates: list[tuple[ResponseStream, Update]]) -> None:
        try:
            chunks = []
            for stream, update in updates:
                stream.entry.record(update)
                envelope = stream.entry.caller.envelope
                chunks.append(Chunk(envelope.call_id, envelope.tag, wire.outputs_of(update)))
            writer.write(chunks)
        except Exception as error:  # an answer with a gap in it must not end as if it were whole
            problem = UnhealthyError(f"the gate did not take the stream's chunks: {error}")
            for stream, _ in updates:
                self._fail(stream, problem)

    def _send(self, stream: ResponseStream, update: Update) -> None:
        if stream.responder is None:  # another answer of the request failed, or there was an outage
            return
        stream.answered += update.final
        last = update.error or stream.answered == update.answers
        stream.entry.record(update)
        try:
            response = wire.response(update, stream.entry.caller.request_id)
            stream.responder.send(response, wire.FINAL if last else 0)
        except Exception as error:  # one broken stream must not silence the others
            _log.exception("could not send a response")
            if not update.error:  # the client must be told, or it would wait for ever
                self._fail(stream, GenerationError(f"a response was lost: {error}"))
                return
        if last:
            self._request_log.write(stream.entry.line())
            stream.responder = None
        if update.final:
            self._metrics.ended(update)

    def _fail(self, stream: ResponseStream, error: DraftgateError) -> None:
        self._send(stream, Update(prompt_tokens=0, error=error))

    def _poll(self, outage: str | None) -> None:
        with self._changed:
            watched = list(self._cancellers.items())
            self._cancellers = {
                each: cancel for each, cancel in watched if each.responder is not None
            }
        try:
            for stream, cancel in watched:
                if outage or stream.responder is None or self._is_abandoned(stream):
                    cancel()
                if outage:
                    self._fail(stream, UnhealthyError(outage))
            self._metrics.flush()
        except Exception:
            _log.exception("could not poll Triton")

    def _is_abandoned(self, stream: ResponseStream) -> bool:
        """The gate reports lost clients itself, since asking Triton costs a round trip per stream."""
        call_id = stream.entry.caller.envelope.call_id
        return call_id in self._abandoned if call_id else bool(stream.responder.is_cancelled())
