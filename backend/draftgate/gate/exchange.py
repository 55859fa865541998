"""What the HTTP ports share: identifying the caller, reading a body, and noticing a disconnect."""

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
from draftgate.serving.messages import PortName

T = TypeVar("T")

_SMALL_BYTES = 1 << 15
_LARGE_BODIES_AT_ONCE = 64  # one key may hold this many bodies of the largest size
_MAX_CONTAINERS = 100_000  # lists, objects and members cost far more to parse than numbers
_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_UPLOAD_SECONDS = 60
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class BodyTooLargeError(RequestError):
    def __init__(self, limit: int) -> None:
        super().__init__("body", f"must be at most {limit} bytes")


def with_callers(app: ASGIApp, port: PortName) -> ASGIApp:
    """Give each request a `state.caller`, and each response that caller's X-Request-Id."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        state["caller"] = Caller.from_headers(port, Headers(scope=scope))

        def with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = state["caller"].request_id
            return send(message)

        await app(scope, receive, with_id)

    return identified


def abandon_when_gone(upstream: Upstream, request: Request, relay: Relay[Any]) -> None:
    """Abandon the call when its client disconnects. The watching task outlives the response."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # every call ends so
            pass
        relay.abandon()

    upstream.spawn(watch())


def json_object(content: bytes) -> dict[str, Any]:
    if len(content) > _MAX_CONTAINERS:
        structure = _JSON_TEXT.sub(b"", content)
        if sum(map(structure.count, b"[{:")) > _MAX_CONTAINERS:
            raise RequestError(
                "body", f"must have at most {_MAX_CONTAINERS} lists, objects and members"
            )
    try:
        return parse_object("body", content.decode())
    except UnicodeDecodeError as error:
        raise RequestError("body", f"must be valid UTF-8; byte {error.start} is not") from None


@dataclass
class _KeyUsage:
    """The large request bodies that one key has in memory."""

    held: int = 0  # bytes
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # a key parses one body at a time


class BodyReader:
    """Parses large bodies on a thread, where keys take turns, so small ones and probes never wait."""

    def __init__(self, upstream: Upstream, limit: int) -> None:
        self._upstream, self._limit = upstream, limit
        self._usage: defaultdict[str | None, _KeyUsage] = defaultdict(_KeyUsage)
        self._parser = ThreadPoolExecutor(1, "draftgate-bodies")

    async def read(self, request: Request, parse: Callable[[bytes], T]) -> T:
        compressed = request.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        content, held = bytearray(), 0
        usage: _KeyUsage | None = None
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in request.stream():
                    content += part
                    if len(content) > self._limit:
                        raise BodyTooLargeError(self._limit)
                    if compressed or len(content) > _SMALL_BYTES:
                        if usage is None:  # a large body needs a valid key
                            description = await self._upstream.describe(request.state.caller)
                            usage = self._usage[description["key"]]
                        size = self._limit if compressed else len(content)
                        usage.held, held = usage.held + size - held, size
                        if usage.held > _LARGE_BODIES_AT_ONCE * self._limit:
                            raise OverloadedError("too many large bodies are waiting; retry later")
            if usage is None:
                return parse(bytes(content))
            plain = self._decompress if compressed else bytes
            async with usage.turn:
                return await asyncio.wrap_future(self._parser.submit(lambda: parse(plain(content))))
        except (ClientDisconnect, TimeoutError):
            raise RequestError("body", f"was cut short, or took over {_UPLOAD_SECONDS} s") from None
        finally:
            if usage:
                usage.held -= held

    def _decompress(self, content: bytearray) -> bytes:
        try:
            plain = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(content, self._limit + 1)
        except zlib.error as error:
            raise RequestError("body", f"cannot be decompressed: {error}") from None
        if len(plain) > self._limit:
            raise BodyTooLargeError(self._limit)
        return plain
