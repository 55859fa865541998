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

_BRIEF_SECONDS = 5
_STATUSES = {"overloaded": 429, "unhealthy": 503}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OUR_NAMES = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "stop_words": "stop",
    "preset": "model",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: DraftgateError) -> "ApiError":
        if isinstance(error, RequestError) and error.code not in _STATUSES:
            return cls(400, str(error), _OUR_NAMES.get(error.field, error.field), error.code)
        return cls(_STATUSES.get(error.code, 500), str(error), code=error.code)


class Upstream:
    def __init__(self, authority: str) -> None:
        self._client = InferenceServerClient(authority)

    async def close(self) -> None:
        await self._client.close()

    async def events(
        self, request: Mapping[str, Any], request_id: str
    ) -> AsyncGenerator[dict[str, Any], None]:
        arguments = infer_arguments(request, request_id)

        async def only() -> AsyncIterator[dict[str, Any]]:
            yield arguments

        replies = self._client.stream_infer(only())
        try:
            async for result, error in replies:
                if error:
                    raise ApiError.of(DraftgateError.from_wire(error.message()))
                event = read_result(result)
                yield event
                if "finish_reason" in event:
                    return
        except InferenceServerException as error:
            raise ApiError(503, f"Triton is not available: {error.message()}") from None
        finally:
            replies.cancel()
        raise ApiError(502, "Triton ended the stream before its last response")

    async def ask(self, request: Mapping[str, Any], request_id: str | None = None) -> None:
        """For a `stop` or a `health` request."""
        try:
            async with asyncio.timeout(_BRIEF_SECONDS):
                async for _ in self.events(request, request_id or uuid.uuid4().hex):
                    pass
        except TimeoutError:
            raise ApiError(503, f"Triton gave no answer in {_BRIEF_SECONDS} s") from None

    async def stop(self, request_id: str) -> None:
        with contextlib.suppress(ApiError):  # it may have ended meanwhile
            await self.ask({"stop": True}, request_id)
