"""Converts Triton's requests to plain values, and the engine's updates to Triton's responses."""

import logging
from typing import Any

import numpy as np
import triton_python_backend_utils as pb
from numpy.typing import NDArray

from draftgate.base.errors import DraftgateError, OverloadedError, RequestError, UnhealthyError
from draftgate.base.strict_json import parse_object
from draftgate.engine.update import Update
from draftgate.serving import quick_json
from draftgate.serving.caller import Caller
from draftgate.serving.signature import (
    OUTPUTS,
    PROMPT_INPUTS,
    UNSUPPORTED_INPUTS,
    engine_settings,
    output_rank,
)
from draftgate.serving.sizes import check_field_count, check_item_count

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_NUMPY_TYPES = {"STRING": object, "INT32": np.int32, "INT64": np.int64, "FP32": np.float32}
_LISTS = ("input_ids", "stop_words", "bad_words", *UNSUPPORTED_INPUTS)
_TRITON_PARAMETERS = ("triton_", "binary_data_output")

_log = logging.getLogger(__name__)


def read_inputs(request: Any) -> dict[str, Any]:
    return {tensor.name(): _value(tensor.name(), tensor.as_numpy()) for tensor in request.inputs()}


def read_parameters(request: Any) -> tuple[Caller, dict[str, Any]]:
    """Return the request's caller, and its other parameters."""
    parameters = parse_object("parameters", request.parameters() or "{}")
    return Caller.from_parameters(parameters, request.request_id()), parameters


def settings_of(
    inputs: dict[str, Any], parameters: dict[str, Any], triton_id: str
) -> dict[str, Any]:
    """Merge the tensors and the request parameters into the flat mapping that the engine takes."""
    check_field_count(len(parameters))
    if misplaced := sorted(parameters.keys() & PROMPT_INPUTS.keys() - {"tools"}):
        raise RequestError(misplaced[0], "is an input of the ensemble, and not a parameter")
    given = [*inputs.items(), *parameters.items()]
    settings = engine_settings(each for each in given if not each[0].startswith(_TRITON_PARAMETERS))
    return settings | {"id": str(settings.get("id", triton_id))}


def _value(name: str, array: NDArray[Any]) -> Any:
    if len(array) != 1:
        raise RequestError(name, f"has a batch of {len(array)} rows; send one request for each")
    check_item_count(name, array.size)
    items = array.reshape(-1).tolist()
    if array.dtype == np.float32:
        items = [float(str(item)) for item in array.flat]  # gives 0.9, not 0.8999999761581421
    elif array.dtype.kind in "OS":
        try:
            items = [item.decode() for item in items]
        except UnicodeDecodeError as error:
            raise RequestError(name, f"must be valid UTF-8; byte {error.start} is not") from None
    return items if name in _LISTS else items[0]


def outputs_of(update: Update) -> dict[str, Any]:
    outputs = update.outputs()
    outputs["batch_index"] = 0
    return outputs


def response(update: Update, request_id: str) -> Any:
    if update.error:
        return error_response(update.error)
    outputs = outputs_of(update)
    if update.final:
        outputs["receipt"] = outputs["receipt"] | {"request_id": request_id}
    return tensors_response(outputs)


def tensors_response(values: dict[str, Any]) -> Any:
    return pb.InferenceResponse([_tensor(name, value) for name, value in values.items()])


def _tensor(name: str, value: Any) -> Any:
    spec = OUTPUTS[name]
    if spec.datatype == "STRING":
        value = value.encode() if isinstance(value, str) else quick_json.dumps(value)
    return pb.Tensor(name, np.array(value, _NUMPY_TYPES[spec.datatype], ndmin=output_rank(name)))


def error_response(error: Exception) -> Any:
    code = pb.TritonError.INTERNAL
    if isinstance(error, OverloadedError | UnhealthyError):
        code = pb.TritonError.UNAVAILABLE
    elif isinstance(error, RequestError):
        code = pb.TritonError.INVALID_ARG
    elif not isinstance(error, DraftgateError):
        _log.error("a request failed unexpectedly", exc_info=error)
        error = DraftgateError(str(error))
    return pb.InferenceResponse(error=pb.TritonError(error.to_wire(), code))
