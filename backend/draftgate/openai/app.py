"""The routes."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from draftgate.base.errors import RequestError, quoted
from draftgate.base.strict_json import parse_object
from draftgate.openai.bodies import read_call
from draftgate.openai.replies import Json, Reply
from draftgate.openai.upstream import ApiError, Upstream

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Site:
    triton: str  # the gRPC port's authority
    model: str
    presets: list[str]
    spell: Callable[[int], str]  # a token's text
    max_body_bytes: int
    quantization: dict[str, str] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)


class _Routes:
    upstream: Upstream

    def __init__(self, site: Site) -> None:
        self._site, self._started = site, int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self.upstream = Upstream(self._site.triton)  # a gRPC channel belongs to its event loop
        yield
        await self.upstream.close()

    def guarded(self, endpoint: Endpoint) -> Endpoint:
        async def checked(request: Request) -> Response:
            scheme, _, offered = request.headers.get("authorization", "").partition(" ")
            key = self._site.api_key
            if key and not (
                scheme.lower() == "bearer"
                and secrets.compare_digest(offered.encode(), key.encode())
            ):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            return await endpoint(request)

        return checked

    async def health(self, request: Request) -> Response:
        try:
            await self.upstream.ask({"health": True})
        except ApiError as error:
            raise ApiError(503, str(error), code="unhealthy") from None
        return _json({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return _json(
            {
                "object": "list",
                "data": list(map(self._card, [self._site.model, *self._site.presets])),
            }
        )

    async def model(self, request: Request) -> Response:
        self._settings_of(request.path_params["name"])
        return _json(self._card(request.path_params["name"]))

    async def complete(self, request: Request, chat: bool) -> Response:
        body = await self._body(request)
        model = body.pop("model", None) or self._site.model
        call = read_call(self._settings_of(model) | body, chat)
        request_id = uuid.uuid4().hex
        reply = Reply(call, model, request_id, self._site.spell)
        events, ended = self.upstream.events(call.request, request_id), asyncio.Event()
        self._stop_when_abandoned(request, request_id, ended)
        try:
            first = await anext(events)  # before the status line, so that a refusal has its own
        except (ApiError, RequestError):
            ended.set()
            raise
        if not call.stream:
            ended.set()
            await events.aclose()
            return _json(reply.whole(first))

        async def lines() -> AsyncIterator[str]:
            event: Json | None = first
            try:
                while event:
                    if "finish_reason" in event:
                        ended.set()
                    yield "".join(map(_event_line, reply.chunks(event)))
                    event = await anext(events, None)
            except ApiError as error:
                yield _event_line(error.body)
            yield "data: [DONE]\n\n"

        return StreamingResponse(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    def _stop_when_abandoned(self, request: Request, request_id: str, ended: asyncio.Event) -> None:
        """In a task of its own, which outlives a response that is cancelled."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # sent at every end
                pass
            if not ended.is_set():
                await self.upstream.stop(request_id)

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _body(self, request: Request) -> Json:
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > self._site.max_body_bytes:
                raise ApiError(413, f"the body must be at most {self._site.max_body_bytes} bytes")
        try:
            return parse_object("body", content.decode())
        except UnicodeDecodeError:
            raise RequestError("body", "must be UTF-8") from None

    def _settings_of(self, model: Any) -> Json:
        if model == self._site.model:
            return {}
        if str(model).lower() in self._site.presets:
            return {"preset": model}
        names = ", ".join([self._site.model, *self._site.presets])
        raise ApiError(
            404, f"model: must be one of {names}; got {quoted(model)}", "model", "model_not_found"
        )

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "draftgate"}
        return card | self._site.quantization


def make_app(site: Site) -> Starlette:
    routes = _Routes(site)
    return Starlette(
        routes=[
            Route("/health", routes.health),
            Route("/v1/models", routes.guarded(routes.models)),
            Route("/v1/models/{name:path}", routes.guarded(routes.model)),
            Route(
                "/v1/chat/completions",
                routes.guarded(partial(routes.complete, chat=True)),
                methods=["POST"],
            ),
            Route(
                "/v1/completions",
                routes.guarded(partial(routes.complete, chat=False)),
                methods=["POST"],
            ),
        ],
        exception_handlers=dict.fromkeys(
            [ApiError, RequestError, HTTPException, ClientDisconnect], _refuse
        ),
        lifespan=routes.lifespan,
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "the body was cut short")
    elif isinstance(error, RequestError):
        error = ApiError.of(error)
    assert isinstance(error, ApiError)
    return _json(error.body, error.status)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _event_line(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
