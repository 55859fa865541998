"""Runs public ports on one thread, in front of a running Triton."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self, TypeVar

import uvloop
from starlette.types import ASGIApp

from draftgate.base.errors import DraftgateError, ServerError
from draftgate.gate.connections import Connections
from draftgate.gate.options import PortOptions
from draftgate.gate.tls import Certificate
from draftgate.gate.upstream import Backend, Upstream

T = TypeVar("T")

_LAST_WRITES_SECONDS = 3


class Port(Protocol):
    async def open(self) -> None: ...

    async def close(self) -> None:
        """Takes no new connection, and returns when the open ones have ended."""


class HttpPort:
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        options: PortOptions,
        certificate: Certificate | None = None,
    ) -> None:
        self._listener = listener
        self._connections = Connections(app, options, certificate.context if certificate else None)

    async def open(self) -> None:
        self._accepting = asyncio.create_task(self._connections.accept_from(self._listener))

    async def close(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        await self._connections.close()


class Ports:
    """Leaving the `with` closes them. What is still open after `drain_seconds` ends as cancelled."""

    def __init__(self, backend: Backend, options: PortOptions, drain_seconds: float = 0) -> None:
        self.options = options
        self._backend, self._drain_seconds = backend, drain_seconds
        self._ports: list[Port] = []
        self._loop = uvloop.new_event_loop()

    def __enter__(self) -> Self:
        threading.Thread(target=self._loop.run_forever, name="draftgate-gate", daemon=True).start()
        self.upstream, self.limits = self._run(self._connect())
        return self

    def __exit__(self, *exception: object) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def open(self, make: Callable[[], Port]) -> None:
        """`make` runs on the ports' own thread."""

        async def opened() -> None:
            port = make()
            await port.open()
            self._ports.append(port)

        self._run(opened())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> tuple[Upstream, dict[str, Any]]:
        upstream = Upstream(self._backend)
        try:
            return upstream, await upstream.probe()
        except DraftgateError as error:
            await upstream.close()
            raise ServerError(
                f"no working draftgate models at the gRPC port {self._backend.authority}: {error}"
            ) from None

    async def _close(self) -> None:
        closed = asyncio.gather(*(each.close() for each in self._ports))
        await asyncio.wait([closed], timeout=self._drain_seconds)
        for relay in self.upstream.relays.values():
            relay.abandon()
        await asyncio.wait([closed], timeout=_LAST_WRITES_SECONDS)
        await self.upstream.close()
