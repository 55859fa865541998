"""Triton's HTTP and metrics ports, with only the routes that read or generate."""

import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import quote

import httpx
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from draftgate.base.errors import DraftgateError, RequestError, ServerError, UnhealthyError
from draftgate.gate.exchange import Bodies, BodyTooLargeError, abandon_when_gone, with_callers
from draftgate.gate.screening import Screened, screen_generate, screen_infer
from draftgate.gate.upstream import Relay, Upstream

_HEADER_LENGTH = "inference-header-content-length"
_RETURNED_HEADERS = ("content-type", "content-length", _HEADER_LENGTH)
_MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version:int}")
_OUR_ERROR = re.compile(rb' \[\w+\]"}\s*\Z')  # it ends with a code
_UNPARSED = re.compile(rb"JSON|parse")
_CLOSED = "serve does not expose this route; with --direct it exposes all of Triton's"


class _Routes:
    def __init__(self, upstream: Upstream, url: str, max_body_bytes: int = 0) -> None:
        self._upstream, self._url, self._bodies = (
            upstream,
            httpx.URL(url),
            Bodies(upstream, max_body_bytes),
        )
        # No connection is kept, since an idle one would hold up Triton's exit.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    async def status(self, request: Request) -> Response:
        return await self._forward(request, b"", {})

    async def details(self, request: Request) -> Response:
        await self._upstream.describe(request.state.caller)  # for its check of the key
        return await self._forward(request, b"", {})

    async def generate(self, request: Request) -> Response:
        return await self._infer(request, partial(screen_generate, caller=request.state.caller))

    async def infer(self, request: Request) -> Response:
        length, caller = request.headers.get(_HEADER_LENGTH), request.state.caller
        return await self._infer(
            request, partial(screen_infer, header_length=length, caller=caller)
        )

    async def _infer(self, request: Request, screen: Callable[[bytes], Screened]) -> Response:
        try:
            header, binary, request.state.caller = await self._bodies.read(request, screen)
        except RequestError as error:
            self._upstream.note_refusal(request.state.caller, error)
            raise
        headers = {_HEADER_LENGTH: str(len(header))} if binary else {}
        return await self._forward(request, header + binary, headers)

    async def _forward(self, request: Request, content: bytes, headers: dict[str, str]) -> Response:
        url = self._url.copy_with(path=quote(request.scope["path"]))
        outgoing = httpx.Request(request.method, url, content=content, headers=headers)
        relay = Relay(self._upstream, request.state.caller, self._exchange(outgoing))
        if content:
            abandon_when_gone(self._upstream, request, relay)
        reply = await anext(relay)
        assert isinstance(reply, httpx.Response)
        returned = {
            name: reply.headers[name] for name in _RETURNED_HEADERS if name in reply.headers
        }
        if "content-length" not in returned:
            return StreamingResponse(_events(relay), reply.status_code, returned)
        whole = b"".join([part async for part in relay if isinstance(part, bytes)])
        status = reply.status_code
        if content and reply.is_error and not _OUR_ERROR.search(whole):
            status = 400 if status == 500 and _UNPARSED.search(whole) else status
            kind = UnhealthyError if status in (500, 503) else ServerError
            self._upstream.note_refusal(request.state.caller, kind("Triton refused it"))
        return Response(whole, status, returned)

    async def _exchange(self, outgoing: httpx.Request) -> AsyncIterator[httpx.Response | bytes]:
        """The response, and then the parts of its body."""
        try:
            async with aclosing(await self._transport.handle_async_request(outgoing)) as reply:
                yield reply
                async for part in reply.aiter_raw():
                    yield part
        except httpx.HTTPError as error:
            raise UnhealthyError(f"Triton is not available: {error!r}") from None


async def _events(relay: Relay[httpx.Response | bytes]) -> AsyncIterator[bytes]:
    try:
        async for part in relay:
            assert isinstance(part, bytes)
            yield part
    except DraftgateError as error:
        yield b"data: " + _error_body(error.to_wire()) + b"\n\n"


def http_app(upstream: Upstream, url: str, max_body_bytes: int) -> ASGIApp:
    routes = _Routes(upstream, url, max_body_bytes)
    table = [
        *(Route(f"/v2/health/{each}", routes.status) for each in ("live", "ready")),
        Route("/v2", routes.details),
        Route("/v2/repository/index", routes.details, methods=["POST"]),
    ]
    for path in _MODEL_PATHS:
        table += [
            Route(f"{path}/ready", routes.status),
            *(Route(path + each, routes.details) for each in ("", "/config", "/stats")),
            Route(f"{path}/generate", routes.generate, methods=["POST"]),
            Route(f"{path}/generate_stream", routes.generate, methods=["POST"]),
            Route(f"{path}/infer", routes.infer, methods=["POST"]),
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
        status, message = error.status_code, _CLOSED if error.status_code == 404 else error.detail
    else:
        statuses = {BodyTooLargeError: 413, UnhealthyError: 503}
        status, message = statuses.get(type(error), 400), error.to_wire()
    return Response(_error_body(message), status, media_type="application/json")


def _error_body(message: str) -> bytes:
    return json.dumps({"error": message}).encode()
