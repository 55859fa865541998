"""Converts a flat request to tritonclient's arguments, and its results back to plain values."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.utils import triton_to_np_dtype

from draftgate.base.errors import RequestError, quoted
from draftgate.serving import quick_json
from draftgate.serving.signature import (
    INPUTS,
    LIST_OUTPUTS,
    TensorSpec,
    model_for,
    require_neutral,
    typed,
)

STRUCT_CODES: dict[str, Any] = {"INT32": "i", "INT64": "q", "FP32": "f"}


def infer_arguments(request: Mapping[str, Any], request_id: str) -> dict[str, Any]:
    return {
        "model_name": model_for(request),
        "inputs": [_input(name, value) for name, value in request.items() if name in INPUTS],
        "parameters": dict(_parameter(*item) for item in request.items() if item[0] not in INPUTS),
        "request_id": request_id,
    }


def wire_type(spec: TensorSpec) -> str:
    return spec.datatype.replace("STRING", "BYTES")


def read_result(result: Any) -> dict[str, Any]:
    """Decode a result's outputs. A text output is one string, after four bytes of its length."""
    response, event = result.get_response(), dict[str, Any]()
    for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            event[output.name] = content[4:].decode()
        else:
            items = memoryview(content).cast(STRUCT_CODES[output.datatype]).tolist()
            event[output.name] = items if output.name in LIST_OUTPUTS else items[0]
    if "receipt" in event:
        event["receipt"] = quick_json.loads(event["receipt"])
    return event


def _input(name: str, value: Any) -> Any:
    datatype = wire_type(INPUTS[name])
    items = [item.encode() if isinstance(item, str) else item for item in typed(name, value)]
    if len(INPUTS[name].dims) > 1:  # only unsupported features take a 2-D input
        require_neutral(name, [value], ())
    array = np.array([items], triton_to_np_dtype(datatype))
    return InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def _parameter(name: str, value: Any) -> tuple[str, Any]:
    """Send a number as text, which cannot overflow, and a list as JSON."""
    if (
        not name.isidentifier()
        or name.startswith(("triton_", "sequence_", "binary_"))
        or name in ("priority", "timeout", "headers")
    ):
        raise RequestError(
            name if name.isidentifier() else "parameters", f"{quoted(name)} is not a setting"
        )
    if isinstance(value, str):
        return name, value.encode(errors="replace").decode()
    return name, value if isinstance(value, bool) else json.dumps(value)
