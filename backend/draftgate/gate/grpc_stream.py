"""One client's gRPC stream, which carries any number of requests."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from draftgate.base.errors import DraftgateError, RequestError, ServerError, UnauthorizedError
from draftgate.gate.chunk_forms import Tag, as_message
from draftgate.gate.relay import Relay
from draftgate.gate.screening import (
    LONGEST_ID,
    caller_of,
    parse_message,
    screen_message,
    stamp_message,
)
from draftgate.gate.upstream import OutageError, Upstream, error_from_triton, refusal
from draftgate.serving.caller import Caller
from draftgate.serving.chunks import Chunk

SERVICE = "inference.GRPCInferenceService"

_POLL_SECONDS = 0.05
_CHECKS_IN_A_TIMEOUT = 4


def caller_in(context: Any) -> Caller:
    headers = dict(context.invocation_metadata() or ())
    return Caller.arriving("grpc", headers.get("authorization"), headers.get("x-request-id"))


def note_tritons_error(upstream: Upstream, caller: Caller, message: str) -> None:
    """Our models record their own errors, but not those that Triton makes."""
    if isinstance(error := error_from_triton(message), ServerError | OutageError):
        upstream.note_refusal(caller, error)


class InferStream:
    def __init__(self, upstream: Upstream, context: Any, patience: float) -> None:
        self._upstream, self._context, self._patience = upstream, context, patience
        self._caller = self._last_caller = caller_in(context)
        self._header_id = dict(context.invocation_metadata() or ()).get("x-request-id")
        self._unanswered: dict[str, deque[Caller]] = {}  # by Triton's request id
        self._writing_since: float | None = None
        self._over = False

    async def run(self, channel: Any, requests: AsyncIterator[bytes]) -> None:
        call = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(self._admitted(requests))
        self._relay: Relay[bytes] = Relay(self._upstream, self._caller, call)
        passing, watching = asyncio.create_task(self._pass_on()), asyncio.create_task(self._watch())
        try:
            done, _ = await asyncio.wait([passing, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._over = True
            self._relay.abandon()
            passing.cancel()
            watching.cancel()
        if ending := done.pop().result():
            self._context.set_code(ending[0])
            self._context.set_details(ending[1])

    async def _pass_on(self) -> tuple[Any, str] | None:
        """Returns the stream's status, unless it ends well."""
        try:
            await self._context.send_initial_metadata([("x-request-id", self._caller.request_id)])
            async for response in self._relay:
                if isinstance(response, Chunk):
                    response = as_message(response)
                else:
                    self._note(ModelStreamInferResponse.FromString(response))
                self._writing_since = time.monotonic()
                await self._context.write(response)
                self._writing_since = None
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                return error.code(), error.details() or ""
            outage = OutageError()
            for callers in self._unanswered.values():
                for caller in callers:
                    self._upstream.log.write(caller, "failed", outage)
            return error.code(), outage.to_wire()
        return None

    async def _watch(self) -> tuple[Any, str]:
        """Returns a status once the client has stopped reading, or has failed to show a key in time."""
        key_due: float | None = time.monotonic() + self._patience
        while True:
            await asyncio.sleep(self._patience / _CHECKS_IN_A_TIMEOUT)
            now = time.monotonic()
            if self._writing_since and now - self._writing_since > self._patience:
                problem = f"the client read nothing for {self._patience:g} s"
                return grpc.StatusCode.DEADLINE_EXCEEDED, problem
            if key_due and now > key_due:
                key_due = None
                try:
                    await self._upstream.describe(self._last_caller)
                except UnauthorizedError as error:
                    if not self._unanswered:
                        return grpc.StatusCode.UNAUTHENTICATED, error.to_wire()
                    key_due = now
                except DraftgateError:
                    key_due = now

    async def _admitted(self, requests: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        with suppress(Exception):  # raising would cancel the call to Triton
            async for request in requests:
                yield self._screened(request).SerializeToString()
                while self._relay.is_backed_up and not self._over:  # the client is not reading
                    await asyncio.sleep(_POLL_SECONDS)

    def _screened(self, request: bytes) -> Any:
        """The request, or else one that `speculator` answers with its refusal, in Triton's own form."""
        message, caller = ModelInferRequest(), self._caller.again(self._header_id)
        try:
            message = parse_message(request)
            caller = caller_of(message, caller)
            tag = Tag(
                message.model_name, message.id, sorted({each.name for each in message.outputs})
            )
            screen_message(message, caller.by_channel(self._upstream.chunks.name, tag.encoded()))
        except RequestError as error:
            message = ModelInferRequest(model_name="speculator", id=message.id[:LONGEST_ID])
            message.inputs.add(
                name="health", datatype="BOOL", shape=[1, 1]
            ).contents.bool_contents.append(True)
            stamp_message(message, caller, **refusal(error))
        self._last_caller = caller
        self._unanswered.setdefault(message.id, deque()).append(caller)
        return message

    def _note(self, message: Any) -> None:
        response = message.infer_response
        final = response.parameters.get("triton_final_response")
        finished = any(each.name == "finish_reason" for each in response.outputs)
        if not (message.error_message or finished or (final and final.bool_param)):
            return
        caller = self._last_caller
        if callers := self._unanswered.get(response.id):
            caller = callers.popleft()
            if not callers:
                del self._unanswered[response.id]
        if message.error_message:
            note_tritons_error(self._upstream, caller, message.error_message)
