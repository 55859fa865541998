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
from draftgate.openai.bodies import Call, Json, read_call
from draftgate.openai.replies import Choices, Reply
from draftgate.openai.response_bodies import NO_STATE, read_response_call
from draftgate.openai.response_replies import OutputItems
from draftgate.openai.upstream import ApiError, Upstream

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Site:
    triton: str  # the gRPC port's authority
    models: list[str]  # the target's names; the first is for a request that gives none
    presets: list[str]
    max_body_bytes: int
    card: dict[str, str] = field(default_factory=dict)  # what a model's entry adds to OpenAI's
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
            await self.upstream.probe()
        except ApiError as error:
            raise ApiError(503, str(error), code="unhealthy") from None
        return _json({"status": "ok"})

    async def models(self, request: Request) -> Response:
        names = [*self._site.models, *self._site.presets]
        return _json({"object": "list", "data": list(map(self._card, names))})

    async def model(self, request: Request) -> Response:
        self._settings_of(request.path_params["name"])
        return _json(self._card(request.path_params["name"]))

    async def complete(self, request: Request, chat: bool) -> Response:
        model, body = await self._model_and_body(request)
        call, request_id = read_call(body, chat), uuid.uuid4().hex
        return await self._answer(request, call, Choices(call, model, request_id), request_id)

    async def respond(self, request: Request) -> Response:
        model, body = await self._model_and_body(request)
        call, request_id = read_response_call(body), uuid.uuid4().hex
        return await self._answer(request, call, OutputItems(body, model, request_id), request_id)

    async def stored(self, request: Request) -> Response:
        raise ApiError(404, f"{quoted(request.url.path)} {NO_STATE}")

    async def _answer(self, request: Request, call: Call, reply: Reply, name: str) -> Response:
        requests = {f"{name}-{at}": each for at, each in enumerate(call.requests)}
        unfinished = list(requests)
        responses = self.upstream.responses(requests, call.names)
        self._stop_when_abandoned(request, unfinished)
        try:
            first = await anext(responses)  # before the status line, so that a refusal has its own
        except ApiError:
            if len(requests) == 1:
                unfinished.clear()
            raise
        if not call.stream:
            whole = reply.whole([first, *[each async for each in responses]])
            unfinished.clear()
            return _json(whole)

        async def lines() -> AsyncIterator[str]:
            try:
                yield reply.part(first)
                async for response in responses:
                    yield reply.part(response)
            except ApiError as error:
                yield reply.ending(error.body)
            else:
                unfinished.clear()
                yield reply.ending(None)

        return StreamingResponse(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    def _stop_when_abandoned(self, request: Request, unfinished: list[str]) -> None:
        """In a task of its own, which outlives a response that is cancelled."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # sent at every end
                pass
            await asyncio.gather(*map(self.upstream.stop, unfinished))

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _model_and_body(self, request: Request) -> tuple[str, Json]:
        body = await self._body(request)
        model = body.pop("model", None) or self._site.models[0]
        return model, self._settings_of(model) | body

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
        if model in self._site.models:
            return {}
        if str(model).lower() in self._site.presets:
            return {"preset": model}
        names = ", ".join([*self._site.models, *self._site.presets])
        raise ApiError(
            404, f"model: must be one of {names}; got {quoted(model)}", "model", "model_not_found"
        )

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "draftgate"}
        return card | self._site.card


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
            Route("/v1/responses", routes.guarded(routes.respond), methods=["POST"]),
            Route(
                "/v1/responses/{rest:path}",
                routes.guarded(routes.stored),
                methods=["GET", "POST", "DELETE"],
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
        error = ApiError.of(error, {})
    assert isinstance(error, ApiError)
    return _json(error.body, error.status)


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
