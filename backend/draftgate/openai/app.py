"""The routes."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp
from tritonclient.grpc import InferResult

from draftgate.base.errors import DraftgateError, RequestError, UnauthorizedError, quoted
from draftgate.gate.exchange import Bodies, abandon_when_gone, json_object, with_callers
from draftgate.gate.relay import Relay
from draftgate.gate.upstream import OutageError, Upstream
from draftgate.openai.bodies import Call, Json, read_call
from draftgate.openai.errors import INTERRUPTIONS, ApiError, UnknownModelError
from draftgate.openai.replies import Choices, Reply, receipt_of
from draftgate.openai.response_bodies import NO_STATE, read_response_call
from draftgate.openai.response_replies import OutputItems
from draftgate.serving import quick_json
from draftgate.serving.caller import Caller
from draftgate.serving.chunks import Chunk
from draftgate.serving.grpc_messages import infer_arguments, read_result
from draftgate.serving.signature import answers_to
from draftgate.serving.sizes import check_counts, check_field_count, largest_body

# It is given what the server serves to the request's key.
Endpoint = Callable[[Request, Json], Awaitable[Response]]
Translator = Callable[[Json, str], tuple[Call, Reply]]  # of a body and its model

_ON_CARDS = ("draft", "quantize", "quantize_draft", "revision", "draft_revision")


@dataclass(frozen=True)
class Site:
    max_prompt_bytes: int
    names: list[str]  # in place of the target's own; the first is for a request that gives none
    needs_key: bool  # so that it stays shut if its Triton is started again with no keys
    api_key: str | None = field(default=None, repr=False)  # unless the server has keys


class _Routes:
    def __init__(self, upstream: Upstream, site: Site) -> None:
        self._upstream, self._site, self._started = upstream, site, int(time.time())
        self._bodies = Bodies(upstream, largest_body(site.max_prompt_bytes, 0))

    def guarded(self, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        """Checks the key. What is refused on this port is recorded, as the engine records its own."""

        async def checked(request: Request) -> Response:
            caller, key = request.state.caller, self._site.api_key
            try:
                served = await self._upstream.describe(caller)
                passes = caller.knows(key) if key else not self._site.needs_key
                if not (served["keyed"] or passes):
                    raise UnauthorizedError()
                return await endpoint(request, served)
            except DraftgateError as error:
                self._upstream.note_refusal(caller, error)
                raise ApiError.of(error, getattr(request.state, "names", {})) from None

        return checked

    async def health(self, request: Request) -> Response:
        try:
            await self._upstream.probe()
        except DraftgateError as error:
            raise ApiError(503, str(error), code="unhealthy") from None
        return _json({"status": "ok"})

    async def models(self, request: Request, served: Json) -> Response:
        names = [*self._names(served), *served["presets"]]
        return _json({"object": "list", "data": [self._card(each, served) for each in names]})

    async def model(self, request: Request, served: Json) -> Response:
        self._settings_of(request.path_params["name"], served)
        return _json(self._card(request.path_params["name"], served))

    async def stored(self, request: Request, served: Json) -> Response:
        raise HTTPException(404, f"{quoted(request.url.path)} {NO_STATE}")

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):  # there is no such route
            self._upstream.note_refusal(request.state.caller, RequestError("route", error.detail))
            error = ApiError(error.status_code, error.detail)
        assert isinstance(error, ApiError)
        return _json(error.body, error.status, error.headers)

    async def generate(self, request: Request, served: Json, translate: Translator) -> Response:
        caller = request.state.caller

        def parse(content: bytes) -> tuple[Call, Reply, list[Json]]:
            body = json_object(content)
            check_field_count(len(body))
            model = body.pop("model", None) or self._names(served)[0]
            call, reply = translate(self._settings_of(model, served) | body, model)
            request.state.names = call.names
            most = served["max_requests"]
            if most and len(call.requests) > 1 and sum(map(answers_to, call.requests)) > most:
                raise RequestError("prompt", f"the prompts times n must be at most {most} here")
            return call, reply, _messages(call, caller, self._upstream.chunks.name)

        call, reply, messages = await self._bodies.read(request, parse)
        relay = Relay(self._upstream, caller, self._upstream.results(messages))
        abandon_when_gone(self._upstream, request, relay)
        responses = self._in_openais_terms(relay, call, caller)
        first = await anext(responses)  # before the status line, so that a refusal has its own
        if not call.stream:
            reply.gather(first)
            async for response in responses:
                reply.gather(response)
            return _json(reply.whole())

        async def lines() -> AsyncIterator[str]:
            try:
                yield reply.part(first)
                async for response in responses:
                    yield reply.part(response)
            except ApiError as error:
                yield reply.ending(error.body)
            else:
                yield reply.ending(None)

        return StreamingResponse(
            lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    async def _in_openais_terms(
        self, relay: Relay[InferResult | DraftgateError], call: Call, caller: Caller
    ) -> AsyncIterator[Json]:
        """Each response gains `prompt_index`, its request's place."""
        unfinished = sum(map(answers_to, call.requests))
        async for item in relay:
            if isinstance(item, Chunk):
                item.outputs["prompt_index"] = int(item.tag)
                yield item.outputs
                continue
            if isinstance(item, DraftgateError):
                if isinstance(item, OutageError):
                    self._upstream.log.write(caller, "failed", item)
                raise ApiError.of(item, call.names)
            response = read_result(item) | {"prompt_index": int(item.get_response().id)}
            reason = response.get("finish_reason")
            if reason in INTERRUPTIONS:
                # OpenAI has no finish reason for these, and `length` would pass for a whole answer.
                if call.stream and response["num_output_tokens"]:
                    yield {name: each for name, each in response.items() if name != "finish_reason"}
                raise ApiError.of_interruption(reason, receipt_of(response))
            yield response
            unfinished -= reason is not None
            if not unfinished:
                relay.finish()
                return
            await asyncio.sleep(0)  # others go between two answers, which may be large
        raise ApiError(502, "Triton ended the stream before its last response")

    def _names(self, served: Json) -> list[str]:
        return self._site.names or [served["target"]]

    def _settings_of(self, model: Any, served: Json) -> Json:
        if model in self._names(served):
            return {}
        if isinstance(model, str) and model.lower() in served["presets"]:
            return {"preset": model}
        names = ", ".join([*self._names(served), *served["presets"]])
        raise UnknownModelError("model", f"must be one of {names}; got {quoted(model)}")

    def _card(self, name: str, served: Json) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "draftgate"}
        return card | {each: served[each] for each in _ON_CARDS}


def _completion(body: Json, model: str, chat: bool) -> tuple[Call, Reply]:
    call = read_call(body, chat)
    return call, Choices(call, model, uuid.uuid4().hex)


def _response(body: Json, model: str) -> tuple[Call, Reply]:
    return read_response_call(body), OutputItems(body, model, uuid.uuid4().hex)


def _messages(call: Call, caller: Caller, channel: str) -> list[Json]:
    """For Triton. Each one's id, and the tag of its chunks, is its place."""
    for each in call.requests:
        check_counts(each)
    return [
        infer_arguments(each | caller.by_channel(channel, str(at)).parameters, str(at))
        for at, each in enumerate(call.requests)
    ]


def make_app(upstream: Upstream, site: Site) -> ASGIApp:
    routes = _Routes(upstream, site)
    translators: dict[str, Translator] = {
        "/v1/chat/completions": partial(_completion, chat=True),
        "/v1/completions": partial(_completion, chat=False),
        "/v1/responses": _response,
    }
    table = [
        Route("/health", routes.health),
        Route("/v1/models", routes.guarded(routes.models)),
        Route("/v1/models/{name:path}", routes.guarded(routes.model)),
        *(
            Route(path, routes.guarded(partial(routes.generate, translate=each)), methods=["POST"])
            for path, each in translators.items()
        ),
        Route(
            "/v1/responses/{rest:path}",
            routes.guarded(routes.stored),
            methods=["GET", "POST", "DELETE"],
        ),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException], routes.refuse)
    return with_callers(Starlette(routes=table, exception_handlers=handlers), "openai")


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(quick_json.dumps(content), status, headers, media_type="application/json")
