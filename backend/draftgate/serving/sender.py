"""Sends responses on a thread of its own, so that a slow client never holds up a round."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftgate.base.errors import GenerationError, UnhealthyError
from draftgate.engine.update import Update
from draftgate.serving import wire
from draftgate.serving.chunks import Chunk, ChunkWriter
from draftgate.serving.metrics import Metrics
from draftgate.serving.request_log import Entry, RequestLog

_POLL_SECONDS = 0.1
_REMEMBERED_TICKETS = 4096

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Stream:
    # Triton's response sender. It is dropped after the last response, because Triton cannot unload
    # a model while one is alive.
    responder: Any
    entry: Entry
    answered: int = 0
    started: bool = False  # its route is chosen at its first update, and never changes
    writer: ChunkWriter | None = None  # if its chunks go straight to the gate


class Sender:
    def __init__(self, metrics: Metrics, log: RequestLog, outage: Callable[[], str | None]) -> None:
        """While `outage` gives a reason, open streams are failed with it, so that no client hangs."""
        self._metrics, self._request_log, self._outage = metrics, log, outage
        self._changed = threading.Condition()  # guards the next four
        self._waiting: dict[tuple[Stream, int], Update] = {}
        self._cancellers: dict[Stream, Callable[[], None]] = {}
        self._abandoned: dict[str, None] = {}  # tickets, oldest first
        self._closing = False
        self._writers: dict[str, ChunkWriter] = {}  # by channel
        self._thread = threading.Thread(target=self._run, name="draftgate-sender", daemon=True)
        self._thread.start()

    def deliver(self, stream: Stream, update: Update) -> None:
        """When sending falls behind, an answer's waiting updates merge into one response."""
        with self._changed:
            if not self._waiting:
                self._changed.notify()
            if (earlier := self._waiting.setdefault((stream, update.index), update)) is not update:
                earlier.absorb(update)

    def watch(self, stream: Stream, cancel: Callable[[], None]) -> None:
        """Call `cancel` if Triton reports that the client has gone, and once the stream is closed."""
        with self._changed:
            self._cancellers[stream] = cancel

    def abandon(self, ticket: str) -> None:
        """It is remembered, since a request that has it may still be on its way here."""
        with self._changed:
            self._abandoned[ticket] = None
            if len(self._abandoned) > _REMEMBERED_TICKETS:
                del self._abandoned[next(iter(self._abandoned))]

    @property
    def open_streams(self) -> int:
        with self._changed:
            return sum(each.responder is not None for each in self._cancellers)

    def close(self) -> None:
        """Returns once everything delivered has been sent."""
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
                self._changed.wait_for(lambda: self._waiting or self._closing, _POLL_SECONDS)
                waiting, self._waiting, closing = self._waiting, {}, self._closing
            self._send_all(waiting)
            if closing or time.monotonic() >= next_poll:
                self._poll("the model was unloaded" if closing else self._outage())
                next_poll = time.monotonic() + _POLL_SECONDS

    def _send_all(self, waiting: dict[tuple[Stream, int], Update]) -> None:
        """One write for each gate's chunks, and then the responses that go through Triton."""
        chunks: dict[ChunkWriter, list[tuple[Stream, Update]]] = defaultdict(list)
        responses = []
        for (stream, _), update in waiting.items():
            if not stream.started:
                stream.started, stream.writer = True, self._writer_to(stream.entry.caller.channel)
            if stream.writer and stream.responder is not None and not update.final:
                chunks[stream.writer].append((stream, update))
            else:
                responses.append((stream, update))
        for writer, updates in chunks.items():
            self._write(writer, updates)
        for stream, update in responses:
            self._send(stream, update)

    def _writer_to(self, channel: str) -> ChunkWriter | None:
        """None for a request that did not come through a gate on this machine."""
        if channel and (channel not in self._writers or self._writers[channel].closed):
            self._writers.pop(channel, None)
            with suppress(OSError):
                self._writers[channel] = ChunkWriter(channel)
        return self._writers.get(channel)

    def _write(self, writer: ChunkWriter, updates: list[tuple[Stream, Update]]) -> None:
        try:
            chunks = []
            for stream, update in updates:
                stream.entry.take(update)
                caller = stream.entry.caller
                chunks.append(Chunk(caller.ticket, caller.tag, wire.outputs_of(update)))
            writer.write(chunks)
        except Exception as error:  # an answer with a gap in it must not end as if it were whole
            problem = UnhealthyError(f"the gate did not take the stream's chunks: {error}")
            for stream, _ in updates:
                self._send(stream, Update(0, error=problem))

    def _send(self, stream: Stream, update: Update) -> None:
        if stream.responder is None:  # another of its answers failed, or there was an outage
            return
        stream.answered += update.final
        last = update.error or stream.answered == update.answers
        stream.entry.take(update)
        try:
            response = wire.response(update, stream.entry.caller.request_id)
            stream.responder.send(response, wire.FINAL if last else 0)
        except Exception as error:  # one broken stream must not silence the others
            _log.exception("could not send a response")
            if not update.error:  # its client must not wait for ever, or miss a part unawares
                self._send(
                    stream, Update(0, error=GenerationError(f"a response was lost: {error}"))
                )
                return
        if last:
            self._request_log.write(stream.entry)
            stream.responder = None
        if update.final:
            self._metrics.ended(update)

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
                    self._send(stream, Update(0, error=UnhealthyError(outage)))
            self._metrics.flush()
        except Exception:
            _log.exception("could not poll Triton")

    def _is_abandoned(self, stream: Stream) -> bool:
        """The gate says so itself. Asking Triton takes a round trip for each stream."""
        ticket = stream.entry.caller.ticket
        return ticket in self._abandoned if ticket else bool(stream.responder.is_cancelled())
