"""Runs the public ports on one thread, in front of a running Triton."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self, TypeVar

import uvicorn
from starlette.types import ASGIApp

from draftgate.base.errors import DraftgateError, ServerError, SetupError
from draftgate.gate.grpc import GrpcPort
from draftgate.gate.http import http_app, metrics_app
from draftgate.gate.tls import Certificate
from draftgate.gate.upstream import Upstream
from draftgate.serving.launcher import Address

T = TypeVar("T")

_LAST_WRITES_SECONDS = 3


class Port(Protocol):
    async def open(self) -> None: ...

    async def close(self) -> None:
        """Takes no new connection, and returns when the open ones have ended."""


class HttpPort:
    def __init__(
        self, app: ASGIApp, listener: socket.socket, certificate: Certificate | None = None
    ) -> None:
        config = uvicorn.Config(
            app, http="h11", ws="none", lifespan="off", log_level="error", backlog=socket.SOMAXCONN
        )
        config.load()
        config.ssl = certificate.context if certificate else None
        self._server, self._listener = uvicorn.Server(config), listener

    async def open(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._listener]))
        while not self._server.started:
            if self._serving.done():
                raise SetupError(f"a port did not open: {self._serving.exception()}")
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._server.should_exit = True
        await self._serving


class Ports:
    """Leaving the `with` closes them. What is still open after `drain_seconds` ends as cancelled."""

    def __init__(self, triton: str, drain_seconds: float = 0) -> None:
        """`triton` is the authority of its gRPC port."""
        self._triton, self._drain_seconds = triton, drain_seconds
        self._ports: list[Port] = []
        self._loop = asyncio.new_event_loop()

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

    def open_tritons(self, inner: Address, public: Address) -> None:
        upstream, largest = self.upstream, self.limits["max_body_bytes"]
        metrics = f"http://{inner.authority(inner.metrics_port)}"
        self.open(lambda: GrpcPort(upstream, public.binding(public.grpc_port), largest))
        self.open(lambda: HttpPort(metrics_app(upstream, metrics), public.listen("metrics")))
        self.open(lambda: HttpPort(http_app(upstream, inner.url, largest), public.listen("http")))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> tuple[Upstream, dict[str, Any]]:
        upstream = Upstream(self._triton)
        try:
            return upstream, await upstream.probe()
        except DraftgateError as error:
            await upstream.close()
            raise ServerError(
                f"no working draftgate models at the gRPC port {self._triton}: {error}"
            ) from None

    async def _close(self) -> None:
        closed = asyncio.gather(*(each.close() for each in self._ports))
        await asyncio.wait([closed], timeout=self._drain_seconds)
        for relay in self.upstream.relays:
            relay.abandon()
        await asyncio.wait([closed], timeout=_LAST_WRITES_SECONDS)
        await self.upstream.close()
