"""Runs the graph in ONNX Runtime on the CPU, directly on torch's buffers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from draftgate.base.errors import require_extra
from draftgate.runners.compiled.built import BuiltEngine
from draftgate.runners.compiled.interface import OptimizationProfile
from draftgate.runners.compiled.manifest import GRAPH_FILE


class OnnxSession:
    device = torch.device("cpu")
    capturable = False

    def __init__(self, built: BuiltEngine) -> None:
        require_extra("onnx", "onnxruntime")
        import onnxruntime

        if built.dtype == torch.bfloat16:
            raise built.refusal(
                "is in bfloat16, which ONNX Runtime lacks", runtime="onnx", dtype="float32"
            )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        # Two sessions and torch take turns on the cores, so idle threads must not keep spinning.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            built.folder / GRAPH_FILE, settings, ["CPUExecutionProvider"]
        )

    def bind(
        self, profile: OptimizationProfile, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
    ) -> Callable[[], None]:
        binding = self._session.io_binding()
        for attach, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                attach(name, "cpu", 0, tensor.numpy().dtype, list(tensor.shape), tensor.data_ptr())
        return partial(self._session.run_with_iobinding, binding)
