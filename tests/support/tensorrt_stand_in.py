"""TensorRT's runtime classes, for a host with no GPU. They record their use, refuse what TensorRT's
documentation forbids, and run the plan's own ONNX graph on the addresses that they were given."""

import ctypes
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch

from draftgate.runners.compiled import tensorrt_session
from draftgate.runners.compiled.interface import UPDATED, OptimizationProfile
from draftgate.runners.compiled.manifest import LibraryVersion
from draftgate.runners.compiled.tensorrt_library import TensorRT
from draftgate_build import toolchains
from draftgate_build.plan import profile_sizes

ExecutionContextAllocationStrategy = Enum("Allocation", ["STATIC", "USER_MANAGED"])
DynamicShapesKernelSpecializationStrategy = Enum("Specialization", ["LAZY", "EAGER"])


class Runtime:
    def __init__(self, logger, record):
        self._record = record

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(serialized_engine, self._record)


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY
    _strategy, _cache = ExecutionContextAllocationStrategy.STATIC, None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return object()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    device_memory_size_v2 = 1000

    def __init__(self, plan, record):
        graph, self._record = onnx.load_from_string(plan).graph, record
        self._inputs, self._outputs = (
            {each.name: each.type.tensor_type for each in side}
            for side in (graph.input, graph.output)
        )
        self._session = onnxruntime.InferenceSession(plan, providers=["CPUExecutionProvider"])

    def get_aliased_input_tensor(self, name):
        aliased = self._record.aliases and name in self._outputs and name.endswith(UPDATED)
        return name.removesuffix(UPDATED) if aliased else None

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        self._record.contexts.append(IExecutionContext(self, runtime_config))
        return self._record.contexts[-1]


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._config, self._profile = engine, config, OptimizationProfile(0)
        self._shapes, self._addresses, self._sizes = {}, {}, {}
        self._has_memory = config._strategy is ExecutionContextAllocationStrategy.STATIC
        self._captured = False

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = OptimizationProfile(profile_index), {}
        return True

    def set_device_memory(self, memory, size):
        assert size >= self._engine.device_memory_size_v2
        self._has_memory = True

    def set_input_shape(self, name, shape):
        assert not self._captured, "a graph of this context would no longer be valid"
        allowed = profile_sizes(self._engine._record.ranges)[self._profile]
        for dimension, size in zip(self._engine._inputs[name].shape.dim, shape, strict=True):
            least, _, most = allowed.get(dimension.dim_param, [dimension.dim_value] * 3)
            if not least <= size <= most:
                return False
            self._sizes[dimension.dim_param] = size
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, memory):
        assert not self._captured
        self._addresses[name] = memory
        return name in self._engine._inputs or name in self._engine._outputs

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        assert stream_handle, "the default stream makes TensorRT synchronise"
        assert self._has_memory
        assert self._shapes.keys() == engine._inputs.keys()
        assert self._addresses.keys() == engine._inputs.keys() | engine._outputs.keys()
        for name in engine._outputs:
            if aliased := engine.get_aliased_input_tensor(name):
                assert self._addresses[name] == self._addresses[aliased]
        if engine._record.capturing:
            assert self in engine._record.executed, "a context must run once before a capture"
            self._captured = True
        engine._record.executed.append(self)
        inputs = {name: self._at(name, kind) for name, kind in engine._inputs.items()}
        results = engine._session.run(list(engine._outputs), inputs)
        for (name, kind), result in zip(engine._outputs.items(), results, strict=True):
            self._at(name, kind)[...] = result
        return True

    def _at(self, name, kind):
        """A dense tensor, as TensorRT takes every one to be."""
        shape = [each.dim_value or self._sizes[each.dim_param] for each in kind.shape.dim]
        assert tuple(shape) == self._shapes.get(name, tuple(shape)), f"{name} contradicts another"
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        raw = ctypes.c_byte * (int(np.prod(shape)) * dtype.itemsize)
        return np.frombuffer(raw.from_address(self._addresses[name]), dtype).reshape(shape)


class Stream:
    cuda_stream = 7

    def __init__(self, device):
        pass

    def wait_stream(self, other):
        pass


def install(monkeypatch):
    """Builds and loads of the runtime `tensorrt` then use the classes above. Returns their record."""
    record = SimpleNamespace(contexts=[], executed=[], aliases=True, capturing=False, ranges=None)
    api = type("Api", (), globals() | {"Runtime": partial(Runtime, record=record)})
    found = TensorRT(api, LibraryVersion(name="tensorrt-rtx", version="1.4.0"))

    def compile_plan(tensorrt, graph, ranges):
        record.ranges = ranges
        return graph

    def capture(work):
        record.capturing = True
        work()
        record.capturing = False
        return work

    monkeypatch.setattr(TensorRT, "find", lambda: found)
    monkeypatch.setattr(TensorRT, "logger", None)
    monkeypatch.setattr(toolchains, "compile_plan", compile_plan)
    monkeypatch.setattr(tensorrt_session, "_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr("draftgate.runners.job.capture_on", lambda device: capture)
    return record
