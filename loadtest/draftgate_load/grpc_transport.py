"""The gRPC counterpart of `draftgate.serving.client.stream`, for use under gevent."""

import contextlib
import queue
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import grpc.experimental.gevent
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from draftgate.base.errors import DraftgateError
from draftgate.serving.client import Events, with_key
from draftgate.serving.grpc_messages import infer_arguments, read_result

# Without this, one user's wait for a response blocks every other user in the process.
grpc.experimental.gevent.init_gevent()

_STOP_SECONDS = 2


def stream(url: str, request: Mapping[str, Any]) -> Events:
    """Yield each response. Closing the iterator early stops the generation."""
    name, finished = uuid.uuid4().hex, False
    try:
        with _sent(url, {**request, "stream": True}, name) as inbox:
            while not finished:
                reply = inbox.get()
                if isinstance(reply, InferenceServerException):
                    finished = True
                    raise DraftgateError.from_wire(reply.message())
                event = read_result(reply)
                finished = "finish_reason" in event
                is_last = reply.get_response().parameters["triton_final_response"].bool_param
                if is_last and not finished:
                    return
                yield event
    finally:
        if not finished:  # send a stop request, since a gRPC cancel does not reach into an ensemble
            with _sent(url, {"stop": True}, name) as inbox, contextlib.suppress(queue.Empty):
                inbox.get(timeout=_STOP_SECONDS)


@contextlib.contextmanager
def _sent(url: str, request: Mapping[str, Any], name: str) -> Iterator["queue.Queue[Any]"]:
    """Send a request, and yield the queue of its replies. A Triton client holds only one stream."""
    inbox: queue.Queue[Any] = queue.Queue()
    with triton.InferenceServerClient(
        url.rpartition("://")[2].rstrip("/"), ssl=url.startswith("https")
    ) as client:
        client.start_stream(lambda result, error: inbox.put(error or result))
        try:
            # If the stream has already failed, its error arrives through the inbox.
            with contextlib.suppress(InferenceServerException):
                client.async_stream_infer(
                    **infer_arguments(with_key(request), name), enable_empty_final_response=True
                )
            yield inbox
        finally:
            client.stop_stream(cancel_requests=True)
