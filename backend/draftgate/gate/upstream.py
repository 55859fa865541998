"""The gate's line to Triton."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import aiohttp
import grpc
from tritonclient.grpc import InferResult
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from draftgate.base.errors import DraftgateError, ServerError, UnhealthyError
from draftgate.gate.chunk_reader import ChunkReader
from draftgate.gate.own_log import OwnLog
from draftgate.serving.caller import GATE_ASKS, GATE_REFUSAL, Caller
from draftgate.serving.chunks import Chunk
from draftgate.serving.control import Control
from draftgate.serving.grpc_messages import infer_arguments, read_result

T = TypeVar("T")

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # So that a Triton which has been started again is found at once.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
BRIEF_SECONDS = 5
_DESCRIPTION_SECONDS = 1  # how long after a reload the old presets may still be listed
_MOST_AHEAD = 8
_MOST_NOTES = 256
_STUB_FAULT = re.compile(r"Stub process '\w+' is not healthy|Failed to process the request\(s\)")


@dataclass(frozen=True)
class Backend:
    """The Triton behind the ports. Only `serve`, which starts it, knows more than its address."""

    authority: str  # of its gRPC port
    launcher_pid: int | None = None
    request_log: Path | None = None
    keys: Path | None = None


class OutageError(UnhealthyError):
    """Triton or one of its Python processes is gone, so no model has recorded the request's end."""

    def __init__(self, reason: str = "the connection to it failed") -> None:
        super().__init__(f"Triton is not available: {reason}")


def error_from_triton(message: str) -> DraftgateError:
    error = DraftgateError.from_wire(message)
    if isinstance(error, ServerError) and _STUB_FAULT.search(message):
        return OutageError("one of its Python processes does not answer")
    return error


class Receiver(Protocol):
    """A caller whose request is still open."""

    def deliver(self, chunk: Chunk) -> None: ...

    def abandon(self) -> None: ...


class Upstream:
    """It belongs to the event loop that makes it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.relays: dict[str, Receiver] = {}  # by ticket
        self.chunks = ChunkReader(self._deliver)
        self.log = OwnLog(backend.request_log, backend.keys)
        # No connection is kept, since an idle one would hold up Triton's exit.
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding", "content-type"),
        )
        self._client = InferenceServerClient(backend.authority, channel_args=CHANNEL_OPTIONS)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._notes = asyncio.Semaphore(_MOST_NOTES)
        self._checks: dict[Any, asyncio.Task[Any]] = {}  # the latest run of each
        self._descriptions: dict[str | None, dict[str, Any]] = {}  # by secret
        self._described_at = 0.0

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        await self._client.close()
        await self.http.close()
        self.chunks.close()
        self.log.close()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """The loop itself keeps no task alive."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def results(
        self, messages: Sequence[dict[str, Any]]
    ) -> AsyncIterator[InferResult | DraftgateError]:
        """`messages` are from `infer_arguments`. Results are left unread, since they grow when read."""

        async def each_in_turn() -> AsyncIterator[dict[str, Any]]:
            for sent, each in enumerate(messages, 1):
                yield each
                # Triton's models take requests in order. Waiting for a probe to pass through both
                # keeps a long list from standing ahead of other callers' requests.
                if sent % _MOST_AHEAD == 0:
                    with contextlib.suppress(DraftgateError):
                        await self._ask("ensemble", {})

        try:
            async for result, fault in self._client.stream_infer(each_in_turn()):
                yield error_from_triton(fault.message()) if fault else result
        except (InferenceServerException, grpc.RpcError):
            yield OutageError()

    async def probe(self) -> dict[str, Any]:
        """Raises DraftgateError unless both models work. Returns the server's limits."""
        return await self._shared(self._probe)

    async def await_models(self) -> None:
        """Wait a moment for any of the models' processes that is paused. Raises UnhealthyError.

        Triton gives up for good on one that ignores a request for a second, and a probe must not be
        that request.
        """
        if not await self._shared(self._models_answer):
            raise UnhealthyError("a model's process does not answer")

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

    async def abandon(self, caller: Caller) -> None:
        with contextlib.suppress(DraftgateError):
            await self._ask("speculator", caller.parameters | {GATE_ASKS: "abandon"})

    def note_refusal(self, caller: Caller, error: DraftgateError) -> None:
        """For the metrics and the log, of a request that our models never saw."""

        async def note() -> None:
            async with self._notes:
                try:
                    await self._ask("speculator", caller.parameters | refusal(error))
                except OutageError:
                    self.log.write(caller, "refused", error)
                except DraftgateError:  # the model answers with the refusal that it has recorded
                    pass

        if isinstance(error, OutageError) or self._notes.locked():
            self.log.write(caller, "refused", error)
        else:
            self.spawn(note())

    def _deliver(self, chunk: Chunk) -> None:
        if relay := self.relays.get(chunk.ticket):
            relay.deliver(chunk)

    async def _shared(self, check: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Anyone may ask for a health check, so those who ask at the same time share one."""
        if check not in self._checks or self._checks[check].done():
            self._checks[check] = self.spawn(check())
        return await asyncio.shield(self._checks[check])

    async def _models_answer(self) -> bool:
        pid = self.backend.launcher_pid
        return pid is None or await asyncio.to_thread(lambda: Control(pid).all_answer())

    async def _probe(self) -> dict[str, Any]:
        deadline = time.monotonic() + BRIEF_SECONDS
        await self.await_models()
        return await self._ask("ensemble", {}, deadline - time.monotonic())

    async def _ask(
        self, model: str, parameters: Mapping[str, str], seconds: float = BRIEF_SECONDS
    ) -> dict[str, Any]:
        message = infer_arguments({"health": True, **parameters}, "") | {"model_name": model}
        try:
            async with asyncio.timeout(seconds):
                responses = [each async for each in self.results([message])]
        except TimeoutError:
            responses = []
        if not responses:
            raise UnhealthyError(f"Triton gave no answer in {BRIEF_SECONDS} s")
        if isinstance(responses[0], DraftgateError):
            raise responses[0]
        return read_result(responses[0])["receipt"]


def refusal(error: DraftgateError) -> dict[str, str]:
    """The parameters with which `speculator` records this error, and answers with it."""
    return {GATE_ASKS: "refuse", GATE_REFUSAL: error.to_wire().encode(errors="replace").decode()}
