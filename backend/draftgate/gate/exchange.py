"""What the HTTP ports share: who is calling, a bounded body, and knowing when the client has gone."""

import asyncio
import re
import zlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftgate.base.errors import OverloadedError, RequestError
from draftgate.base.strict_json import parse_object
from draftgate.gate.relay import Relay
from draftgate.gate.upstream import Upstream
from draftgate.serving.caller import Caller

T = TypeVar("T")

_SMALL_BYTES = 1 << 15
_LARGE_BODIES_AT_ONCE = 64  # at their largest, for each key
_MOST_CONTAINERS = 100_000  # lists, objects and their members, which cost far more than numbers
_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_UPLOAD_SECONDS = 60
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class BodyTooLargeError(RequestError):
    def __init__(self, limit: int) -> None:
        super().__init__("body", f"must be at most {limit} bytes")


def with_callers(app: ASGIApp, port: str) -> ASGIApp:
    """Gives each request a `state.caller`, and each response that caller's X-Request-Id."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        given = headers.get("authorization"), headers.get("x-request-id")
        state["caller"] = Caller.arriving(port, *given)

        def with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = state["caller"].request_id
            return send(message)

        await app(scope, receive, with_id)

    return identified


def abandon_when_gone(upstream: Upstream, request: Request, relay: Relay[Any]) -> None:
    """In a task of its own, which outlives a response that is cancelled."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # sent at every end
            pass
        relay.abandon()

    upstream.spawn(watch())


def json_object(content: bytes) -> dict[str, Any]:
    if len(content) > _MOST_CONTAINERS:
        structure = _JSON_TEXT.sub(b"", content)
        if sum(map(structure.count, b"[{:")) > _MOST_CONTAINERS:
            raise RequestError(
                "body", f"must have at most {_MOST_CONTAINERS} lists, objects and members"
            )
    try:
        return parse_object("body", content.decode())
    except UnicodeDecodeError as error:
        raise RequestError("body", f"must be valid UTF-8; byte {error.start} is not") from None


@dataclass
class _Share:
    """One key's large bodies."""

    held: int = 0  # bytes
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # so one at a time awaits the parser


class Bodies:
    """Large ones are parsed on a thread, so that small ones and probes do not wait. Keys take turns."""

    def __init__(self, upstream: Upstream, limit: int) -> None:
        self._upstream, self._limit = upstream, limit
        self._shares: defaultdict[str | None, _Share] = defaultdict(_Share)
        self._parser = ThreadPoolExecutor(1, "draftgate-bodies")

    async def read(self, request: Request, parse: Callable[[bytes], T]) -> T:
        packed = request.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        content, held = bytearray(), 0
        share: _Share | None = None
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in request.stream():
                    content += part
                    if len(content) > self._limit:
                        raise BodyTooLargeError(self._limit)
                    if packed or len(content) > _SMALL_BYTES:
                        if share is None:  # such work is only for those who have a key
                            served = await self._upstream.describe(request.state.caller)
                            share = self._shares[served["key"]]
                        size = self._limit if packed else len(content)
                        share.held, held = share.held + size - held, size
                        if share.held > _LARGE_BODIES_AT_ONCE * self._limit:
                            raise OverloadedError("too many large bodies are waiting; retry later")
            if share is None:
                return parse(bytes(content))
            plain = self._unpacked if packed else bytes
            async with share.turn:
                return await asyncio.wrap_future(self._parser.submit(lambda: parse(plain(content))))
        except (ClientDisconnect, TimeoutError):
            raise RequestError("body", f"was cut short, or took over {_UPLOAD_SECONDS} s") from None
        finally:
            if share:
                share.held -= held

    def _unpacked(self, content: bytearray) -> bytes:
        try:
            unpacked = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(content, self._limit + 1)
        except zlib.error as error:
            raise RequestError("body", f"cannot be decompressed: {error}") from None
        if len(unpacked) > self._limit:
            raise BodyTooLargeError(self._limit)
        return unpacked
