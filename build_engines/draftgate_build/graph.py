"""Writes the decoder as an ONNX graph with an in-place KV cache. `interface.py` lists its tensors."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from draftgate.model.architecture import Architecture
from draftgate.model.weights import weight_shapes
from draftgate.runners.compiled.interface import UPDATED, cache_names

_OPSET, _IR_VERSION = 24, 11
_TYPES = {
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
}
_LARGEST_CACHED = 60_000.0  # just under float16's largest finite value


def build_graph(architecture: Architecture, dtype: str, cells: int, tap: int | None) -> ModelProto:
    decoder = _Decoder(architecture, _TYPES[dtype])
    decoder.write(tap)

    def declare(kind: int, shapes: dict[str, Any]) -> list[Any]:
        return [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()]

    cache = ["rows", architecture.kv_heads, cells, architecture.head_size]
    caches = dict.fromkeys(cache_names(architecture), cache)
    rope = dict.fromkeys(["rope_cos", "rope_sin"], (cells, architecture.head_size // 2))
    indices = {
        "tokens": ["rows", "width"],
        "positions": ["rows", "width"],
        "write_at": ["rows"],
        "picks": ["rows", "picked"],
    }
    inputs = [
        *declare(TensorProto.INT64, indices),
        *declare(TensorProto.BOOL, {"mask": ["rows", 1, "width", "length"]}),
        *declare(_TYPES[dtype], caches | rope | weight_shapes(architecture)),
    ]
    outputs = {"logits": ["rows", "picked", architecture.vocab_size]}
    if tap is not None:
        outputs["hidden"] = ["rows", "picked", architecture.hidden_size]
    outputs |= {name + UPDATED: cache for name in caches}
    graph = helper.make_graph(
        decoder.nodes,
        architecture.family,
        inputs,
        declare(_TYPES[dtype], outputs),
        list(decoder.constants.values()),
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="draftgate"
    )


class _Nodes:
    """Collects a graph's nodes and constants. Methods take and return the names of tensors."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}

    def op(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        name = name or f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], f"node_{name}", **attributes))
        return name

    def ints(self, *values: int) -> str:
        name = f"ints_{'_'.join(map(str, values))}"
        self.constants[name] = numpy_helper.from_array(np.array(values, np.int64), name)
        return name

    def scalar(self, value: float, kind: int) -> str:
        name = f"scalar_{value}"
        self.constants[name] = helper.make_tensor(name, kind, [], [value])
        return name

    def part(self, value: str, axis: int, begin: int, end: int) -> str:
        return self.op("Slice", value, self.ints(begin), self.ints(end), self.ints(axis))

    def reshape(self, value: str, *sizes: int | str) -> str:
        """Each size is a number, or the name of a one-element tensor."""
        parts = [size if isinstance(size, str) else self.ints(size) for size in sizes]
        return self.op("Reshape", value, self.op("Concat", *parts, axis=0))

    def size(self, value: str, axis: int) -> str:
        return self.part(self.op("Shape", value), 0, axis, axis + 1)


class _Decoder(_Nodes):
    """Writes the decoder's layers. Between layers, the states are flat: [rows * width, hidden]."""

    def __init__(self, architecture: Architecture, kind: int) -> None:
        super().__init__()
        self.shape, self.kind = architecture, kind
        self.weights = weight_shapes(architecture)
        self.rows, self.width = self.size("tokens", 0), self.size("tokens", 1)
        self.length = self.size("mask", 3)
        # A KV head's query heads lie along the token axis, so that its cache is read only once.
        self.mask = self.op(
            "Concat", *["mask"] * (architecture.heads // architecture.kv_heads), axis=2
        )

    def write(self, tap: int | None) -> None:
        states = self.op("Gather", "embedding", self.reshape("tokens", -1))
        for index in range(self.shape.layers):
            if index == tap:
                self.op("Identity", self.picked(states), name="hidden")
            normed = self.norm(states, f"{index}.attention_norm")
            states = self.op("Add", states, self.attention(normed, index))
            states = self.op("Add", states, self.mlp(self.norm(states, f"{index}.mlp_norm"), index))
        # Pick the positions before the output head, so that a prefill computes one row of logits.
        final = self.norm(
            self.reshape(self.picked(states), -1, self.shape.hidden_size), "final_norm"
        )
        logits = self.product(final, "head" if "head" in self.weights else "embedding")
        logits = self.reshape(logits, self.rows, self.size("picks", 1), self.shape.vocab_size)
        self.op("Identity", logits, name="logits")

    def picked(self, states: str) -> str:
        by_row = self.reshape(states, self.rows, self.width, self.shape.hidden_size)
        return self.op(
            "GatherND", by_row, self.op("Unsqueeze", "picks", self.ints(2)), batch_dims=1
        )

    def attention(self, states: str, index: int) -> str:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        qkv = self.reshape(
            self.product(states, f"{index}.qkv"), self.rows, self.width, heads + 2 * kv_heads, size
        )
        qkv = self.op("Transpose", qkv, perm=[0, 2, 1, 3])
        queries = self.rotated(self.part(qkv, 1, 0, heads), index, "query_norm")
        keys = self.rotated(self.part(qkv, 1, heads, heads + kv_heads), index, "key_norm")
        values = self.part(qkv, 1, heads + kv_heads, heads + 2 * kv_heads)
        mixed = self.op(
            "Attention",
            self.reshape(queries, self.rows, kv_heads, -1, size),
            self.cached(keys, f"{index}.keys"),
            self.cached(values, f"{index}.values"),
            self.mask,  # ONNX's causal flag aligns to the upper left, which is wrong for a cache
        )
        mixed = self.op(
            "Transpose", self.reshape(mixed, self.rows, heads, self.width, size), perm=[0, 2, 1, 3]
        )
        return self.product(self.reshape(mixed, -1, heads * size), f"{index}.attention_out")

    def rotated(self, heads: str, index: int, norm: str) -> str:
        heads = self.norm(heads, f"{index}.{norm}") if self.shape.head_norms else heads
        if index in self.shape.unrotated:
            return heads
        return self.op("RotaryEmbedding", heads, "rope_cos", "rope_sin", "positions")

    def cached(self, new: str, cache: str) -> str:
        """Write `new` into the cache, and return as much of the cache as the mask covers."""
        # A mask does not hide NaN, so a broken request would otherwise spoil its slot for the next.
        finite = self.op("Less", self.op("Abs", new), self.scalar(_LARGEST_CACHED, self.kind))
        new = self.op("Where", finite, new, self.scalar(0.0, self.kind))
        updated = self.op("TensorScatter", cache, new, "write_at", axis=-2, name=cache + UPDATED)
        return self.op("Slice", updated, self.ints(0), self.length, self.ints(2))

    def mlp(self, states: str, index: int) -> str:
        both, size = self.product(states, f"{index}.gate_up"), self.shape.mlp_size
        gate, up = self.part(both, 1, 0, size), self.part(both, 1, size, 2 * size)
        opened = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.product(opened, f"{index}.down")

    def norm(self, states: str, weight: str) -> str:
        """RMS norm, computed in float32 whatever the dtype, because the squares overflow float16."""
        wide = [self.op("Cast", each, to=TensorProto.FLOAT) for each in (states, weight)]
        normed = self.op("RMSNormalization", *wide, axis=-1, epsilon=self.shape.norm_eps)
        return self.op("Cast", normed, to=self.kind)

    def product(self, states: str, weight: str) -> str:
        result = self.op("Gemm", states, weight, transB=1)
        bias = f"{weight}.bias"
        return self.op("Add", result, bias) if bias in self.weights else result
