"""Runs a compiled plan in TensorRT, directly on torch's buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.base.fallbacks import Fallbacks
from draftgate.runners.compiled.built import BuiltEngine, describe_gpu
from draftgate.runners.compiled.interface import UPDATED, OptimizationProfile, cache_names
from draftgate.runners.compiled.manifest import PLAN_FILE
from draftgate.runners.compiled.tensorrt_library import TensorRT


class TensorRTSession:
    capturable = True

    def __init__(self, built: BuiltEngine, device: torch.device, fallbacks: Fallbacks) -> None:
        tensorrt = TensorRT.find()
        built.check_platform(tensorrt.library, describe_gpu(device))
        tensorrt.check_gpu(_capability(device), built.manifest.dtype)
        self.device = device
        api = tensorrt.api
        self._runtime = api.Runtime(tensorrt.logger)
        self._engine = self._runtime.deserialize_cuda_engine(
            (built.folder / PLAN_FILE).read_bytes()
        )
        if self._engine is None:
            raise built.refusal(f"does not load in {tensorrt.library} on this GPU", force=None)
        with fallbacks.attempt("in_place_cache"):
            for name in cache_names(built.checkpoint.architecture):
                if self._engine.get_aliased_input_tensor(name + UPDATED) != name:
                    raise SetupError(f"the plan copies {name} in every pass")
        self._configs = {
            profile: self._engine.create_runtime_config() for profile in OptimizationProfile
        }
        for config in self._configs.values():
            config.set_execution_context_allocation_strategy(
                api.ExecutionContextAllocationStrategy.USER_MANAGED
            )
        if tensorrt.is_rtx:
            # TensorRT-RTX compiles kernels at run time, and the contexts share them. A pass that will be
            # captured must wait for them, or its CUDA graph would keep the slow fallback kernels.
            self._kernels = self._configs[OptimizationProfile.PREFILL].create_runtime_cache()
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            for profile, config in self._configs.items():
                config.set_runtime_cache(self._kernels)
                if profile is not OptimizationProfile.PREFILL:
                    config.dynamic_shapes_kernel_specialization_strategy = eager
        # Passes never overlap, so all the contexts share one workspace.
        size = self._engine.device_memory_size_v2
        self._workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device)
        self._prefill = self._context(OptimizationProfile.PREFILL)

    def bind(
        self, profile: OptimizationProfile, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
    ) -> Callable[[], None]:
        # A CUDA graph is valid only while its context's shapes are unchanged, so each shape gets a context.
        context = (
            self._prefill if profile is OptimizationProfile.PREFILL else self._context(profile)
        )
        for name, tensor in inputs.items():
            _require(
                context.set_input_shape(name, tuple(tensor.shape)), f"take the shape of {name}"
            )
        for name, tensor in (inputs | outputs).items():
            _require(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")

        def call() -> None:
            # On the default stream TensorRT would synchronise. A side stream also works inside a capture.
            current = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(current)
            _require(context.execute_async_v3(self._stream.cuda_stream), "run")
            current.wait_stream(self._stream)

        return call

    def _context(self, profile: OptimizationProfile) -> Any:
        context = self._engine.create_execution_context(self._configs[profile])
        _require(context is not None, "make an execution context")
        selected = context.set_optimization_profile_async(int(profile), self._stream.cuda_stream)
        _require(selected, f"select the profile {profile.name}")
        context.set_device_memory(self._workspace.data_ptr(), len(self._workspace))
        return context


def _capability(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        raise SetupError("--runtime tensorrt needs a CUDA device. On a CPU, use --runtime onnx.")
    return torch.cuda.get_device_capability(device)


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise SetupError(f"TensorRT could not {action}; its log gives the reason")
