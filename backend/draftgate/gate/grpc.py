"""Triton's gRPC port, with only the calls that read or generate. Responses pass as they are."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from draftgate.base.errors import (
    DraftgateError,
    RequestError,
    ServerError,
    SetupError,
    UnauthorizedError,
)
from draftgate.gate.screening import caller_of, screen_message, stamp_message
from draftgate.gate.upstream import Relay, Upstream, refusal
from draftgate.serving.caller import Caller

_SERVICE, _HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
_STATUS_CALLS = ("ServerLive", "ServerReady", "ModelReady")
_DETAIL_CALLS = (
    "ServerMetadata",
    "ModelMetadata",
    "ModelConfig",
    "ModelStatistics",
    "RepositoryIndex",
)
_ERROR_TAG = b"\n"  # a stream's response starts with this only if it has an error_message
_LONGEST_ID = 1024
_POLL_SECONDS = 0.05
_LAST_WRITES_SECONDS = 0.5


class GrpcPort:
    def __init__(self, upstream: Upstream, authority: str, max_message_bytes: int) -> None:
        self._upstream, self._authority = upstream, authority
        unlimited = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(upstream.authority, unlimited)
        unary, handlers = grpc.unary_unary_rpc_method_handler, grpc.method_handlers_generic_handler
        calls = {
            **{name: unary(partial(self._status, _SERVICE, name)) for name in _STATUS_CALLS},
            **{name: unary(partial(self._details, name)) for name in _DETAIL_CALLS},
            "ModelInfer": unary(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        health = {"Check": unary(partial(self._status, _HEALTH, "Check"))}
        self._server = grpc.aio.server(
            handlers=[handlers(_SERVICE, calls), handlers(_HEALTH, health)],
            options=[
                ("grpc.max_receive_message_length", max_message_bytes),
                ("grpc.so_reuseport", 0),
            ],
        )

    async def open(self) -> None:
        try:
            self._server.add_insecure_port(self._authority)
        except RuntimeError:
            raise SetupError(f"cannot listen on {self._authority} (--grpc-port)") from None
        await self._server.start()

    async def close(self) -> None:
        """For after a drain. A client keeps its stream open between requests, and is not waited for."""
        await self._server.stop(_LAST_WRITES_SECONDS)
        await self._channel.close()

    async def _status(self, service: str, name: str, request: bytes, context: Any) -> bytes:
        try:
            return await self._channel.unary_unary(f"/{service}/{name}")(request)
        except grpc.aio.AioRpcError as error:
            return await context.abort(error.code(), error.details())

    async def _details(self, name: str, request: bytes, context: Any) -> bytes:
        try:
            await self._upstream.describe(_caller(context))
        except DraftgateError as error:
            codes: dict[type, Any] = {UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED}
            await context.abort(
                codes.get(type(error), grpc.StatusCode.UNAVAILABLE), error.to_wire()
            )
        return await self._status(_SERVICE, name, request, context)

    async def _infer(self, request: bytes, context: Any) -> bytes:
        caller = _caller(context)
        try:
            message = _parsed(request)
            caller = caller_of(message, _caller(context, message.id))
            screen_message(message, caller)
        except RequestError as error:
            self._upstream.note_refusal(caller, error)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, error.to_wire())

        async def response() -> AsyncIterator[bytes]:
            call = self._channel.unary_unary(f"/{_SERVICE}/ModelInfer")
            yield await call(message.SerializeToString())

        await context.send_initial_metadata([("x-request-id", caller.request_id)])
        relay = Relay(self._upstream, caller, response())
        try:
            return await anext(relay)
        except grpc.aio.AioRpcError as error:
            self._note_if_tritons(caller, error.details() or "")
            return await context.abort(error.code(), error.details())
        finally:
            relay.abandon()

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        caller, over = _caller(context), False

        async def admitted() -> AsyncIterator[bytes]:
            with suppress(Exception):  # raising would cancel the call to Triton
                async for request in requests:
                    yield _admitted(request, context, caller.ticket).SerializeToString()
                    while relay.is_backed_up and not over:  # the client is not reading
                        await asyncio.sleep(_POLL_SECONDS)

        call = self._channel.stream_stream(f"/{_SERVICE}/ModelStreamInfer")(admitted())
        relay: Relay[bytes] = Relay(self._upstream, caller, call)
        try:
            await context.send_initial_metadata([("x-request-id", caller.request_id)])
            async for response in relay:
                if response.startswith(_ERROR_TAG):
                    failure = ModelStreamInferResponse.FromString(response)
                    own = _caller(context, failure.infer_response.id)
                    self._note_if_tritons(own, failure.error_message)
                await context.write(response)
        except grpc.aio.AioRpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            over = True
            relay.abandon()

    def _note_if_tritons(self, caller: Caller, message: str) -> None:
        if isinstance(error := DraftgateError.from_wire(message), ServerError):
            self._upstream.note_refusal(caller, error)


def _caller(context: Any, triton_id: str = "") -> Caller:
    headers = dict(context.invocation_metadata() or ())
    request_id = headers.get("x-request-id") or triton_id
    return Caller.arriving("grpc", headers.get("authorization"), request_id)


def _parsed(request: bytes) -> Any:
    try:
        return ModelInferRequest.FromString(request)
    except DecodeError:
        raise RequestError("body", "is not a ModelInferRequest") from None


def _admitted(request: bytes, context: Any, ticket: str) -> Any:
    """The request, or else one that `speculator` answers with its refusal, in Triton's own form."""
    message, caller = ModelInferRequest(), _caller(context)
    try:
        message = _parsed(request)
        caller = replace(caller_of(message, _caller(context, message.id)), ticket=ticket)
        screen_message(message, caller)
    except RequestError as error:
        message = ModelInferRequest(model_name="speculator", id=message.id[:_LONGEST_ID])
        message.inputs.add(
            name="health", datatype="BOOL", shape=[1, 1]
        ).contents.bool_contents.append(True)
        stamp_message(message, caller, **refusal(error))
    return message
