"""Sends responses on a thread of its own, so that a slow client never holds up a round."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from draftgate.base.errors import UnhealthyError
from draftgate.engine.update import Update
from draftgate.serving import wire
from draftgate.serving.metrics import Metrics
from draftgate.serving.request_log import Entry, RequestLog

_POLL_SECONDS = 0.1
_REMEMBERED_TICKETS = 4096

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Stream:
    # Triton's response sender. It is dropped after the last response, because Triton cannot unload
    # a model while one is alive.
    channel: Any
    entry: Entry
    answered: int = 0


class Sender:
    def __init__(self, metrics: Metrics, log: RequestLog, outage: Callable[[], str | None]) -> None:
        """While `outage` gives a reason, open streams are failed with it, so that no client hangs."""
        self._metrics, self._request_log, self._outage = metrics, log, outage
        self._changed = threading.Condition()  # guards the next four
        self._waiting: dict[tuple[Stream, int], Update] = {}
        self._cancellers: dict[Stream, Callable[[], None]] = {}
        self._abandoned: dict[str, None] = {}  # tickets, oldest first
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="draftgate-sender", daemon=True)
        self._thread.start()

    def deliver(self, stream: Stream, update: Update) -> None:
        """When sending falls behind, an answer's waiting updates merge into one response."""
        with self._changed:
            if (earlier := self._waiting.setdefault((stream, update.index), update)) is not update:
                earlier.absorb(update)
            self._changed.notify()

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
            return sum(each.channel is not None for each in self._cancellers)

    def close(self) -> None:
        """Returns once everything delivered has been sent."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        closing, next_poll = False, 0.0
        while not closing:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing, _POLL_SECONDS)
                waiting, self._waiting, closing = self._waiting, {}, self._closing
            for (stream, _), update in waiting.items():
                self._send(stream, update)
            if closing or time.monotonic() >= next_poll:
                self._poll("the model was unloaded" if closing else self._outage())
                next_poll = time.monotonic() + _POLL_SECONDS

    def _send(self, stream: Stream, update: Update) -> None:
        if stream.channel is None:  # another of its answers failed, or there was an outage
            return
        stream.answered += update.final
        last = update.error or stream.answered == update.answers
        stream.entry.take(update)
        try:
            response = wire.response(update, stream.entry.caller.request_id)
            stream.channel.send(response, wire.FINAL if last else 0)
        except Exception:  # one broken stream must not silence the others
            _log.exception("could not send a response")
        if last:
            self._request_log.write(stream.entry)
            stream.channel = None
        if update.final:
            self._metrics.ended(update)

    def _poll(self, outage: str | None) -> None:
        with self._changed:
            watched = list(self._cancellers.items())
            self._cancellers = {
                each: cancel for each, cancel in watched if each.channel is not None
            }
        try:
            for stream, cancel in watched:
                over = stream.channel is None or stream.entry.caller.ticket in self._abandoned
                if outage or over or stream.channel.is_cancelled():
                    cancel()
                if outage:
                    self._send(stream, Update(0, error=UnhealthyError(outage)))
            self._metrics.flush()
        except Exception:
            _log.exception("could not poll Triton")
