"""Merges one call's responses from Triton with its chunks from the chunk channel, in order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Generic, Self, TypeVar

from draftgate.base.errors import DraftgateError
from draftgate.gate.upstream import Upstream
from draftgate.serving.caller import Caller
from draftgate.serving.chunks import Chunk
from draftgate.serving.messages import Abandon

T = TypeVar("T")

_MAX_UNREAD = 1024


class Relay(Generic[T]):
    """Triton's responses are read to their end, even if the client has gone.

    Cancelling the call would not do: Triton would neither free an ensemble's request nor stop it.
    """

    def __init__(self, upstream: Upstream, caller: Caller, source: AsyncIterator[T]) -> None:
        self._upstream, self._caller = upstream, caller
        self._unread: asyncio.Queue[T | Chunk | None] = asyncio.Queue()  # None ends it
        self._ending: Exception = StopAsyncIteration()
        self._settled = False
        upstream.relays[caller.envelope.call_id] = self
        self._reading = upstream.spawn(self._read(source))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T | Chunk:
        item = await self._unread.get()
        if item is None:
            raise self._ending
        return item

    @property
    def is_backed_up(self) -> bool:
        return self._unread.qsize() > _MAX_UNREAD

    def deliver(self, chunk: Chunk) -> None:
        self._unread.put_nowait(chunk)

    def finish(self) -> None:
        """Note that every answer has come, though Triton may not have closed its stream yet."""
        self._settled = True

    def abandon(self) -> None:
        """Cancel whichever of the call's requests are still running."""
        if not (self._settled or self._reading.done()):
            self._settled = True
            self._upstream.spawn(self._send_abandon())

    async def _send_abandon(self) -> None:
        with suppress(DraftgateError):
            await self._upstream.send(self._caller, Abandon(self._caller.envelope.call_id))

    async def _read(self, source: AsyncIterator[T]) -> None:
        try:
            async for item in source:
                self._upstream.chunks.catch_up()
                self._unread.put_nowait(item)
        except Exception as error:
            self._upstream.chunks.catch_up()
            self._ending = error
        finally:
            del self._upstream.relays[self._caller.envelope.call_id]
            self._unread.put_nowait(None)
