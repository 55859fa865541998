"""Triton's HTTP and metrics ports, with only the routes that read or generate."""

import json
import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from draftgate.base.errors import DraftgateError, ServerError, UnhealthyError
from draftgate.gate.chunk_forms import as_event
from draftgate.gate.exchange import Bodies, BodyTooLargeError, abandon_when_gone, with_callers
from draftgate.gate.relay import Relay
from draftgate.gate.screening import Screened, screen_generate, screen_infer
from draftgate.gate.upstream import OutageError, Upstream, error_from_triton
from draftgate.serving.caller import Caller
from draftgate.serving.chunks import Chunk

_HEADER_LENGTH = "inference-header-content-length"
_RETURNED_HEADERS = ("content-type", _HEADER_LENGTH)
_EVENT_STREAM = "text/event-stream"
_MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version:int}")
_OUR_ERROR = re.compile(rb' \[\w+\]"}\s*\Z')  # it ends with a code
_UNPARSED = re.compile(rb"JSON|parse")
_CLOSED = "serve does not expose this route; with --direct it exposes Triton's own"


class _Reply(NamedTuple):
    """Any reply of Triton's but a stream that has begun well."""

    body: bytes
    status: int
    headers: dict[str, str]


class _Routes:
    def __init__(self, upstream: Upstream, url: str, max_body_bytes: int = 0) -> None:
        self._upstream, self._url = upstream, url
        self._bodies = Bodies(upstream, max_body_bytes)

    async def status(self, request: Request) -> Response:
        (reply,) = [each async for each in self._exchange(request, b"", {})]
        assert isinstance(reply, _Reply)
        return Response(*reply)

    async def readiness(self, request: Request) -> Response:
        """Triton's own answer stays 200 when the engine has stopped."""
        try:
            await self._upstream.probe()
        except DraftgateError as error:
            return _error_response(error.to_wire(), 503)
        return await self.status(request)

    async def details(self, request: Request) -> Response:
        await self._upstream.describe(request.state.caller)  # for its check of the key
        return await self.status(request)

    async def generate(self, request: Request) -> Response:
        return await self._infer(request, screen_generate)

    async def generate_stream(self, request: Request) -> Response:
        channel, model = self._upstream.chunks.name, request.path_params["model"]
        return await self._infer(request, partial(screen_generate, channel=channel, model=model))

    async def infer(self, request: Request) -> Response:
        length = request.headers.get(_HEADER_LENGTH)
        return await self._infer(request, partial(screen_infer, header_length=length))

    async def _infer(
        self, request: Request, screen: Callable[[bytes, Caller], Screened]
    ) -> Response:
        caller = request.state.caller
        try:
            screened = await self._bodies.read(request, lambda content: screen(content, caller))
        except DraftgateError as error:
            self._upstream.note_refusal(caller, error)
            raise
        caller = request.state.caller = screened.caller
        if screened.is_probe:
            await self._upstream.await_models()
        headers = {_HEADER_LENGTH: str(len(screened.header))} if screened.binary else {}
        responses = self._exchange(request, screened.header + screened.binary, headers)
        relay = Relay(self._upstream, caller, responses)
        abandon_when_gone(self._upstream, request, relay)
        try:
            first = await anext(relay, b"")
            if isinstance(first, _Reply):
                return self._whole(first, caller)
        except OutageError as error:
            if not screened.is_probe:
                self._upstream.log.write(caller, "failed", error)
            raise
        return StreamingResponse(self._events(first, relay, caller), media_type=_EVENT_STREAM)

    def _whole(self, reply: _Reply, caller: Caller) -> Response:
        body, status, headers = reply
        if status >= 400 and not _OUR_ERROR.search(body):
            if isinstance(error := error_from_triton(body.decode(errors="replace")), OutageError):
                raise error
            status = 400 if status == 500 and _UNPARSED.search(body) else status
            kind = UnhealthyError if status in (500, 503) else ServerError
            self._upstream.note_refusal(caller, kind("Triton refused it"))
        return Response(body, status, headers)

    async def _events(
        self, part: bytes | Chunk | _Reply, relay: Relay[bytes | _Reply], caller: Caller
    ) -> AsyncIterator[bytes]:
        try:
            while part:
                if isinstance(part, Chunk):
                    yield as_event(part)
                else:  # an error that follows chunks is the first that Triton sees of the stream
                    yield part.body if isinstance(part, _Reply) else part
                part = await anext(relay, b"")
        except OutageError as error:
            self._upstream.log.write(caller, "failed", error)
            yield b"data: %b\n\n" % _error_body(error.to_wire())

    async def _exchange(
        self, request: Request, content: bytes, headers: dict[str, str]
    ) -> AsyncIterator[bytes | _Reply]:
        """Yields one whole reply, or else a stream's events. No event is split between two parts."""
        url = self._url + quote(request.scope["path"])
        try:
            async with self._upstream.http.request(
                request.method, url, data=content or None, headers=headers
            ) as reply:
                if reply.ok and reply.content_type == _EVENT_STREAM:
                    pending = bytearray()
                    async for part in reply.content.iter_any():
                        pending += part
                        if pending.endswith(b"\n\n"):
                            yield bytes(pending)
                            pending.clear()
                else:
                    own = {
                        name: reply.headers[name]
                        for name in _RETURNED_HEADERS
                        if name in reply.headers
                    }
                    yield _Reply(await reply.read(), reply.status, own)
        except aiohttp.ClientError:
            raise OutageError from None


def http_app(upstream: Upstream, url: str, max_body_bytes: int) -> ASGIApp:
    routes = _Routes(upstream, url, max_body_bytes)
    table = [
        Route("/v2/health/live", routes.status),
        Route("/v2/health/ready", routes.readiness),
        Route("/v2", routes.details),
        Route("/v2/repository/index", routes.details, methods=["POST"]),
    ]
    for path in _MODEL_PATHS:
        table += [
            Route(f"{path}/generate_stream", routes.generate_stream, methods=["POST"]),
            Route(f"{path}/generate", routes.generate, methods=["POST"]),
            Route(f"{path}/infer", routes.infer, methods=["POST"]),
            Route(f"{path}/ready", routes.readiness),
            *(Route(path + each, routes.details) for each in ("", "/config", "/stats")),
        ]
    return _app(table)


def metrics_app(upstream: Upstream, url: str) -> ASGIApp:
    return _app([Route("/metrics", _Routes(upstream, url).status)])


def _app(table: list[Route]) -> ASGIApp:
    handlers: Any = dict.fromkeys([DraftgateError, HTTPException], _refuse)
    return with_callers(Starlette(routes=table, exception_handlers=handlers), "http")


async def _refuse(request: Request, error: DraftgateError | HTTPException) -> Response:
    """In Triton's form, and like Triton with status 400 for whatever our models refuse."""
    if isinstance(error, HTTPException):
        status = error.status_code
        return _error_response(_CLOSED if status == 404 else error.detail, status)
    if isinstance(error, BodyTooLargeError):
        return _error_response(error.to_wire(), 413)
    return _error_response(error.to_wire(), 503 if isinstance(error, UnhealthyError) else 400)


def _error_response(message: str, status: int) -> Response:
    return Response(_error_body(message), status, media_type="application/json")


def _error_body(message: str) -> bytes:
    return json.dumps({"error": message}).encode()
