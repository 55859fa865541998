"""The gate's line to Triton's gRPC port."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from draftgate.base.errors import DraftgateError, UnhealthyError
from draftgate.serving.caller import GATE_ASKS, GATE_REFUSAL, Caller
from draftgate.serving.grpc_messages import infer_arguments, read_result

T = TypeVar("T")

_BRIEF_SECONDS = 5
_DESCRIPTION_SECONDS = 1  # how long after a reload the old presets may still be listed
_MOST_NOTES = 256
_MOST_UNREAD = 1024


class Relay(Generic[T]):
    """What Triton sends for one caller. It is read to its end even if the client has gone.

    Triton never frees an ensemble's request that was cancelled, and does not stop its generation.
    """

    def __init__(self, upstream: "Upstream", caller: Caller, source: AsyncIterator[T]) -> None:
        self._upstream, self._caller = upstream, caller
        self._unread: asyncio.Queue[tuple[T] | Exception] = asyncio.Queue()
        self._settled = False
        self._reading = upstream.spawn(self._read(source))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item = await self._unread.get()
        if isinstance(item, Exception):
            raise item
        return item[0]

    @property
    def is_backed_up(self) -> bool:
        return self._unread.qsize() > _MOST_UNREAD

    def finish(self) -> None:
        """Every answer has come, though Triton may not have closed its stream yet."""
        self._settled = True

    def abandon(self) -> None:
        """Whatever still runs ends as cancelled."""
        if not (self._settled or self._reading.done()):
            self._settled = True
            self._upstream.spawn(self._upstream.tell(self._caller, {GATE_ASKS: "abandon"}))

    async def _read(self, source: AsyncIterator[T]) -> None:
        self._upstream.relays.add(self)
        try:
            async for item in source:
                self._unread.put_nowait((item,))
            self._unread.put_nowait(StopAsyncIteration())
        except Exception as error:
            self._unread.put_nowait(error)
        finally:
            self._upstream.relays.discard(self)


class Upstream:
    """It belongs to the event loop that makes it."""

    def __init__(self, authority: str) -> None:
        self.authority = authority
        self.relays: set[Relay[Any]] = set()
        self._client = InferenceServerClient(authority)
        self._tasks: set[asyncio.Task[None]] = set()
        self._notes = asyncio.Semaphore(_MOST_NOTES)
        self._descriptions: dict[str | None, dict[str, Any]] = {}  # by secret
        self._described_at = 0.0

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self._client.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The loop itself keeps no task alive."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def responses(
        self, messages: Sequence[dict[str, Any]]
    ) -> AsyncIterator[dict[str, Any] | DraftgateError]:
        """`messages` are from `infer_arguments`. Each response gains its request's `id`."""

        async def each_in_turn() -> AsyncIterator[dict[str, Any]]:
            for each in messages:
                yield each

        try:
            async for result, fault in self._client.stream_infer(each_in_turn()):
                if fault:
                    yield DraftgateError.from_wire(fault.message())
                else:
                    yield read_result(result) | {"id": result.get_response().id}
        except InferenceServerException as error:
            yield UnhealthyError(f"Triton is not available: {error.message()}")

    async def probe(self) -> dict[str, Any]:
        """Raises DraftgateError unless both models work. Returns the server's limits."""
        return await self._ask("ensemble", {})

    async def describe(self, caller: Caller) -> dict[str, Any]:
        """What is served to this caller. Raises UnauthorizedError."""
        if time.monotonic() - self._described_at > _DESCRIPTION_SECONDS:
            self._descriptions, self._described_at = {}, time.monotonic()
        known = self._descriptions
        if caller.secret not in known:
            known[caller.secret] = await self._ask(
                "speculator", caller.parameters | {GATE_ASKS: "describe"}
            )
        return known[caller.secret]

    def note_refusal(self, caller: Caller, error: DraftgateError) -> None:
        """For the metrics and the log, of a request that our models never saw."""

        async def note() -> None:
            async with self._notes:
                await self.tell(caller, refusal(error))

        if not self._notes.locked():
            self.spawn(note())

    async def tell(self, caller: Caller, parameters: Mapping[str, str]) -> None:
        with contextlib.suppress(DraftgateError):
            await self._ask("speculator", caller.parameters | dict(parameters))

    async def _ask(self, model: str, parameters: Mapping[str, str]) -> dict[str, Any]:
        message = infer_arguments({"health": True, **parameters}, "") | {"model_name": model}
        try:
            async with asyncio.timeout(_BRIEF_SECONDS):
                responses = [each async for each in self.responses([message])]
        except TimeoutError:
            responses = []
        if not responses:
            raise UnhealthyError(f"Triton gave no answer in {_BRIEF_SECONDS} s")
        if isinstance(responses[0], DraftgateError):
            raise responses[0]
        return responses[0]["receipt"]


def refusal(error: DraftgateError) -> dict[str, str]:
    """The parameters with which `speculator` records this error, and answers with it."""
    return {GATE_ASKS: "refuse", GATE_REFUSAL: error.to_wire().encode(errors="replace").decode()}
