"""The decoder that Llama, Qwen2 and Qwen3 share."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from draftgate.model.architecture import Architecture
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.linear import Linear, make_linear, plain_linear
from draftgate.model.ops import HeadNorms, Layout, Ops
from draftgate.model.weights import Weights

_PACKING_THREADS = 4  # packing a matrix is single-threaded, and each one in hand costs memory


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Tensor  # [vocab, hidden]
    layers: Iterable[Layer]
    final_norm: Tensor
    head: Linear
    step_bytes: int  # the weights that any pass must read

    def __call__(
        self, tokens: Tensor, layout: Layout, cache: Tensor, ops: Ops, taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor | None]:
        """tokens: [tokens]; cache: [layers, 2 kv_heads, cells, head_size].

        Returns the input of `head`, [tokens, hidden], and the inputs of the layers in `taps` side
        by side, [tokens, taps * hidden]. Layer i's input is transformers' `hidden_states[i]`.
        """
        residual = self.embedding[tokens].to(self.final_norm.dtype)
        update, tapped = None, []
        for index, layer in enumerate(self.layers):
            qkv = ops.project(residual, update, layer.attention_norm, layer.qkv)
            if index in taps:
                tapped.append(residual.clone())
            qkv = qkv.unflatten(1, (-1, self.architecture.head_size))
            attended = ops.attend(qkv, layer.head_norms, cache[index], layout)
            update = ops.contract(residual, attended, layer.attention_out)
            gated = ops.expand(residual, update, layer.mlp_norm, layer.gate_up)
            update = ops.contract(residual, gated, layer.down)
        states = ops.add_norm(residual, update, self.final_norm)
        return states, torch.cat(tapped, 1) if tapped else None

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        on_layer: Callable[[int], None] = lambda loaded: None,
    ) -> Self:
        builder = _Builder(Weights(checkpoint, device), dtype, make_linear)
        layers = []
        with ThreadPoolExecutor(min(_PACKING_THREADS, torch.get_num_threads())) as pool:
            for layer in pool.map(builder.layer, range(checkpoint.architecture.layers)):
                layers.append(layer)
                on_layer(len(layers))
        return cls._around(layers, builder)

    @classmethod
    def for_one_pass(cls, checkpoint: Checkpoint, on_layer: Callable[[int], None]) -> Self:
        """In float32 on the CPU, holding one layer at a time, so that any size of model fits."""
        builder = _Builder(Weights(checkpoint, torch.device("cpu")), torch.float32, plain_linear)

        def layers() -> Iterator[Layer]:
            for index in range(checkpoint.architecture.layers):
                yield builder.layer(index)
                on_layer(index + 1)

        return cls._around(layers(), builder)

    @classmethod
    def _around(cls, layers: Iterable[Layer], builder: "_Builder") -> Self:
        weights = builder.weights
        embedding = weights["embedding"]
        if embedding.device.type == "cuda":
            embedding = embedding.to(builder.dtype)  # so that a tied head shares its memory
        head = builder.product("head", None if "head" in weights else embedding)
        norm = builder.norm("final_norm")
        return cls(weights.architecture, embedding, layers, norm, head, sum(builder.sizes))


@dataclass
class _Builder:
    weights: Weights
    dtype: torch.dtype
    make: Callable[[Tensor, Tensor | None, torch.dtype], tuple[Linear, int]]
    sizes: list[int] = field(default_factory=list)

    def norm(self, name: str) -> Tensor:
        return self.weights[name].to(self.dtype)

    def product(self, name: str, weight: Tensor | None = None) -> Linear:
        """weight: [outputs, inputs], in place of the named one."""
        weight = self.weights[name] if weight is None else weight
        bias = self.weights.get(f"{name}.bias")
        linear, size = self.make(weight, bias, self.dtype)
        self.sizes.append(size)
        return linear

    def layer(self, index: int) -> Layer:
        head_norms = None
        if self.weights.architecture.head_norms:
            head_norms = HeadNorms(self.norm(f"{index}.query_norm"), self.norm(f"{index}.key_norm"))
        return Layer(
            self.norm(f"{index}.attention_norm"),
            self.product(f"{index}.qkv"),
            head_norms,
            self.product(f"{index}.attention_out"),
            self.norm(f"{index}.mlp_norm"),
            self.product(f"{index}.gate_up"),
            self.product(f"{index}.down"),
        )
