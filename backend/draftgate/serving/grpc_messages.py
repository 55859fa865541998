"""A flat request to tritonclient's arguments, and its results back to plain values."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.utils import triton_to_np_dtype

from draftgate.base.errors import RequestError, quoted
from draftgate.serving.signature import (
    GENERATION_INPUTS,
    INPUT_IDS,
    LIST_OUTPUTS,
    PROMPT_INPUTS,
    model_for,
)

_TENSORS = PROMPT_INPUTS | INPUT_IDS | GENERATION_INPUTS
_KINDS = {"STRING": str, "BOOL": bool, "FP32": int | float}


def infer_arguments(request: Mapping[str, Any], request_id: str) -> dict[str, Any]:
    return {
        "model_name": model_for(request),
        "inputs": [_input(name, value) for name, value in request.items() if name in _TENSORS],
        "parameters": dict(
            _parameter(*item) for item in request.items() if item[0] not in _TENSORS
        ),
        "request_id": request_id,
    }


def read_result(result: Any) -> dict[str, Any]:
    event: dict[str, Any] = {}
    for output in result.get_response().outputs:
        items = result.as_numpy(output.name).reshape(-1).tolist()
        items = [item.decode() if isinstance(item, bytes) else item for item in items]
        event[output.name] = items if output.name in LIST_OUTPUTS else items[0]
    if "receipt" in event:
        event["receipt"] = json.loads(event["receipt"])
    return event


def _input(name: str, value: Any) -> Any:
    """NumPy would make 1 of 1.5 and true of "no", so the kinds are checked first."""
    datatype, dims = _TENSORS[name]
    items = value if isinstance(value, list) and dims == (-1,) else [value]
    kind: Any = _KINDS.get(datatype, int)
    wire_type = datatype.replace("STRING", "BYTES")
    try:
        if not all(
            isinstance(item, kind) and isinstance(item, bool) == (kind is bool) for item in items
        ):
            raise ValueError
        if kind is int and not all(
            np.iinfo(datatype.lower()).min <= item <= np.iinfo(datatype.lower()).max
            for item in items
        ):
            raise ValueError
        items = [item.encode() if kind is str else item for item in items]
        array = np.array([items], triton_to_np_dtype(wire_type))
    except (ValueError, OverflowError):
        raise RequestError(name, f"must be a valid {datatype}; got {quoted(value)}") from None
    return InferInput(name, array.shape, wire_type).set_data_from_numpy(array)


def _parameter(name: str, value: Any) -> tuple[str, Any]:
    """Numbers go as text, which has no limit to overflow, and lists as JSON."""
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
