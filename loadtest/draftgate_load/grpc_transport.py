"""The gRPC counterpart of `draftgate.serving.client.stream`, for use under gevent."""

import contextlib
import json
import queue
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import grpc.experimental.gevent
import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from draftgate.serving.client import Events, ServerError
from draftgate.serving.signature import GENERATION_INPUTS, PROMPT_INPUTS

# Without this, one user's wait for a response blocks every other user in the process.
grpc.experimental.gevent.init_gevent()

_TENSORS = PROMPT_INPUTS | GENERATION_INPUTS
_READ = (
    "num_output_tokens",
    "finish_reason",
    "total_draft_tokens",
    "total_accepted_draft_tokens",
    "receipt",
)
_STOP_SECONDS = 2


def stream(url: str, request: Mapping[str, Any]) -> Events:
    """Yields the outputs that a load test reads. Leaving early stops the generation."""
    name, finished = uuid.uuid4().hex, False
    try:
        with _sent(url, {**request, "stream": True}, name) as inbox:
            while not finished:
                reply = inbox.get()
                if isinstance(reply, InferenceServerException):
                    finished = True
                    raise ServerError(reply.message())
                event = _event(reply)
                finished = "finish_reason" in event
                if (
                    not finished
                    and reply.get_response().parameters["triton_final_response"].bool_param
                ):
                    return
                yield event
    finally:
        if not finished:  # a gRPC cancel does not reach into an ensemble
            with _sent(url, {"stop": True}, name) as inbox, contextlib.suppress(queue.Empty):
                inbox.get(timeout=_STOP_SECONDS)


@contextlib.contextmanager
def _sent(url: str, request: Mapping[str, Any], name: str) -> Iterator["queue.Queue[Any]"]:
    """A client holds one stream, so each request has its own. They share one connection."""
    inbox: queue.Queue[Any] = queue.Queue()
    inputs = [_input(key, value) for key, value in request.items() if key in _TENSORS]
    parameters = {key: value for key, value in request.items() if key not in _TENSORS}
    with triton.InferenceServerClient(
        url.rpartition("://")[2].rstrip("/"), ssl=url.startswith("https")
    ) as client:
        client.start_stream(lambda result, error: inbox.put(error or result))
        try:
            # A stream that has already failed says why through the inbox.
            with contextlib.suppress(InferenceServerException):
                client.async_stream_infer(
                    "ensemble",
                    inputs,
                    request_id=name,
                    parameters=parameters,
                    enable_empty_final_response=True,
                )
            yield inbox
        finally:
            client.stop_stream(cancel_requests=True)


def _input(name: str, value: Any) -> Any:
    datatype = _TENSORS[name].datatype.replace("STRING", "BYTES")
    array = np.array(value, triton_to_np_dtype(datatype), ndmin=2)
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def _event(result: Any) -> dict[str, Any]:
    arrays = {name: result.as_numpy(name) for name in _READ}
    event = {name: array.item() for name, array in arrays.items() if array is not None}
    if "finish_reason" in event:
        event |= {
            "finish_reason": event["finish_reason"].decode(),
            "receipt": json.loads(event["receipt"]),
        }
    return event
