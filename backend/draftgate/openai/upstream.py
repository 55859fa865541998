"""Requests to Triton, and its errors in OpenAI's terms."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from draftgate.base.errors import DraftgateError, RequestError
from draftgate.serving.grpc_messages import infer_arguments, read_result
from draftgate.serving.signature import answers_to

_BRIEF_SECONDS = 5
_STATUSES = {"overloaded": 429, "unhealthy": 503}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: DraftgateError, names: Mapping[str, str]) -> "ApiError":
        """`names` says what the client calls our fields."""
        if isinstance(error, RequestError) and error.code not in _STATUSES:
            field = names.get(error.field, error.field)
            return cls(400, f"{field}: {error.problem}", field, error.code)
        return cls(_STATUSES.get(error.code, 500), str(error), code=error.code)


class Upstream:
    def __init__(self, authority: str) -> None:
        self._client = InferenceServerClient(authority)

    async def close(self) -> None:
        await self._client.close()

    async def responses(
        self, requests: Mapping[str, Mapping[str, Any]], names: Mapping[str, str]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """`requests` are by their ids. Each response gains `prompt_index`, its request's place."""
        try:
            arguments = [infer_arguments(each, request_id) for request_id, each in requests.items()]
        except RequestError as error:
            raise ApiError.of(error, names) from None
        places = {request_id: at for at, request_id in enumerate(requests)}
        unfinished = sum(map(answers_to, requests.values()))

        async def each_in_turn() -> AsyncIterator[dict[str, Any]]:
            for each in arguments:
                yield each

        replies = self._client.stream_infer(each_in_turn())
        try:
            async for result, fault in replies:
                if fault:
                    raise ApiError.of(DraftgateError.from_wire(fault.message()), names)
                response = read_result(result)
                yield response | {"prompt_index": places[result.get_response().id]}
                unfinished -= "finish_reason" in response
                if not unfinished:
                    return
        except InferenceServerException as error:
            raise ApiError(503, f"Triton is not available: {error.message()}") from None
        finally:
            replies.cancel()
        raise ApiError(502, "Triton ended the stream before its last response")

    async def probe(self) -> dict[str, Any]:
        """Raises ApiError unless Triton is healthy. Returns what it says that it serves."""
        return (await self._ask({"health": True}, uuid.uuid4().hex))["receipt"]

    async def stop(self, request_id: str) -> None:
        with contextlib.suppress(ApiError):  # it may have ended meanwhile
            await self._ask({"stop": True}, request_id)

    async def _ask(self, request: Mapping[str, Any], request_id: str) -> dict[str, Any]:
        try:
            async with asyncio.timeout(_BRIEF_SECONDS):
                (response,) = [each async for each in self.responses({request_id: request}, {})]
        except TimeoutError:
            raise ApiError(503, f"Triton gave no answer in {_BRIEF_SECONDS} s") from None
        return response
