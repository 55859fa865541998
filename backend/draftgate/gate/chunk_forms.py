"""Writes a chunk from the chunk channel as Triton would write a response, over HTTP or gRPC."""

import struct
from functools import lru_cache
from typing import Any

import msgspec
from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

from draftgate.serving import quick_json
from draftgate.serving.chunks import Chunk
from draftgate.serving.grpc_messages import STRUCT_CODES, wire_type
from draftgate.serving.signature import OUTPUTS, output_rank

_VERSION = "1"  # each model has only one version


class ChunkTag(msgspec.Struct, array_like=True):
    """The parts of a request that each of its responses repeats."""

    model: str
    id: str
    outputs: list[str] = []  # the outputs that were asked for; empty means all

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()


_TAGS = msgspec.json.Decoder(ChunkTag)


def as_event(chunk: Chunk) -> bytes:
    """Return an event of /generate_stream, where a tensor of one element becomes a scalar."""
    tag = _TAGS.decode(chunk.tag)
    event: dict[str, Any] = {"model_name": tag.model, "model_version": _VERSION}
    if tag.id:
        event["id"] = tag.id
    for name, value in chunk.outputs.items():
        if isinstance(value, dict):
            value = quick_json.dumps(value).decode()
        event[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return b"data: %b\n\n" % quick_json.dumps(event)


def as_message(chunk: Chunk) -> bytes:
    """Return a serialized message of a gRPC stream."""
    tag, counts, contents = _TAGS.decode(chunk.tag), [], []
    for name, value in chunk.outputs.items():
        if tag.outputs and name not in tag.outputs:
            continue
        if isinstance(value, int):
            count, content = 1, value.to_bytes(4, "little")  # a chunk's integers are all INT32
        elif isinstance(value, (str, dict)):
            text = value.encode() if isinstance(value, str) else quick_json.dumps(value)
            count, content = 1, len(text).to_bytes(4, "little") + text
        else:
            items = value if isinstance(value, list) else [value]
            count = len(items)
            content = struct.pack(f"<{count}{STRUCT_CODES[OUTPUTS[name].datatype]}", *items)
        counts.append((name, count))
        contents.append(content)
    values = {"id": tag.id, "raw_output_contents": contents}
    # Protobuf merges messages that follow one another.
    return _description(tag.model, tuple(counts)) + _serialized(values)


@lru_cache(maxsize=1024)
def _description(model: str, counts: tuple[tuple[str, int], ...]) -> bytes:
    """Serialize the outputs' names, types and shapes, which most chunks have in common."""
    outputs = [
        {
            "name": name,
            "datatype": wire_type(OUTPUTS[name]),
            "shape": [1] * (output_rank(name) - 1) + [count],
        }
        for name, count in counts
    ]
    parameters = {"triton_final_response": {"bool_param": False}}
    return _serialized(
        {
            "model_name": model,
            "model_version": _VERSION,
            "parameters": parameters,
            "outputs": outputs,
        }
    )


def _serialized(response: dict[str, Any]) -> bytes:
    return ModelStreamInferResponse(infer_response=response).SerializeToString()
