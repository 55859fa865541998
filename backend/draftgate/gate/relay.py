"""Carries one caller's responses from Triton, and its chunks from the channel, to its port."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from draftgate.gate.upstream import Upstream
from draftgate.serving.caller import Caller
from draftgate.serving.chunks import Chunk

T = TypeVar("T")

_MOST_UNREAD = 1024


@dataclass
class _End:
    cause: Exception


class Relay(Generic[T]):
    """Triton's side is read to its end even if the client has gone.

    Triton never frees an ensemble's request that was cancelled, and does not stop its generation.
    """

    def __init__(self, upstream: Upstream, caller: Caller, source: AsyncIterator[T]) -> None:
        self._upstream, self._caller = upstream, caller
        self._unread: asyncio.Queue[T | Chunk | _End] = asyncio.Queue()
        self._settled = False
        upstream.relays[caller.ticket] = self
        self._reading = upstream.spawn(self._read(source))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T | Chunk:
        item = await self._unread.get()
        if isinstance(item, _End):
            raise item.cause
        return item

    @property
    def is_backed_up(self) -> bool:
        return self._unread.qsize() > _MOST_UNREAD

    def deliver(self, chunk: Chunk) -> None:
        self._unread.put_nowait(chunk)

    def finish(self) -> None:
        """Every answer has come, though Triton may not have closed its stream yet."""
        self._settled = True

    def abandon(self) -> None:
        """Whatever still runs ends as cancelled."""
        if not (self._settled or self._reading.done()):
            self._settled = True
            self._upstream.spawn(self._upstream.abandon(self._caller))

    async def _read(self, source: AsyncIterator[T]) -> None:
        cause: Exception = StopAsyncIteration()
        try:
            async for item in source:
                self._upstream.chunks.catch_up()
                self._unread.put_nowait(item)
        except Exception as error:
            self._upstream.chunks.catch_up()
            cause = error
        finally:
            del self._upstream.relays[self._caller.ticket]
            self._unread.put_nowait(_End(cause))
