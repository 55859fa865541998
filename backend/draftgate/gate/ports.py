"""Runs the public ports on one thread of this process, in front of a running Triton."""

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager

import uvloop

from draftgate.base.errors import DraftgateError, ServerError
from draftgate.gate.connections import HttpPort
from draftgate.gate.grpc import GrpcPort
from draftgate.gate.http import http_app, metrics_app
from draftgate.gate.options import GateConfig
from draftgate.gate.upstream import Upstream
from draftgate.serving.launcher import Address

Port = HttpPort | GrpcPort
PortFactory = Callable[[Upstream], Sequence[Port]]

_LAST_WRITES_SECONDS = 3
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class TritonPorts:
    """The factory of the three public ports that stand in for Triton's own, at `inner`."""

    def __init__(self, inner: Address, public: Address) -> None:
        self._inner, self._grpc = inner, public.binding(public.grpc_port)
        self._http, self._metrics = public.listen("http"), public.listen("metrics")

    def __call__(self, upstream: Upstream) -> list[Port]:
        metrics_url = f"http://{self._inner.authority(self._inner.metrics_port)}"
        return [
            GrpcPort(upstream, self._grpc),
            HttpPort(metrics_app(upstream, metrics_url), self._metrics, upstream.config.options),
            HttpPort(http_app(upstream, self._inner.url), self._http, upstream.config.options),
        ]


@contextmanager
def serving_ports(config: GateConfig) -> Iterator[None]:
    loop, stack, gc_threshold = uvloop.new_event_loop(), AsyncExitStack(), gc.get_threshold()
    threading.Thread(target=loop.run_forever, name="draftgate-gate", daemon=True).start()
    try:
        asyncio.run_coroutine_threadsafe(_open(config, stack), loop).result()
        # A garbage collection stalls every stream, and a reply's log-probabilities start thousands.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        yield
    finally:
        gc.set_threshold(*gc_threshold)
        gc.unfreeze()
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


async def _open(config: GateConfig, stack: AsyncExitStack) -> None:
    upstream, ports = Upstream(config), list[Port]()
    stack.push_async_callback(_close, upstream, ports)
    try:
        await upstream.probe()
    except DraftgateError as error:
        raise ServerError(
            f"no working draftgate models at the gRPC port {config.triton}: {error}"
        ) from None
    for factory in config.factories:
        for port in factory(upstream):
            await port.open()
            ports.append(port)


async def _close(upstream: Upstream, ports: list[Port]) -> None:
    closed = asyncio.gather(*(each.close() for each in ports))
    await asyncio.wait([closed], timeout=upstream.config.drain_seconds)
    for relay in upstream.relays.values():
        relay.abandon()
    await asyncio.wait([closed], timeout=_LAST_WRITES_SECONDS)
    await upstream.close()
