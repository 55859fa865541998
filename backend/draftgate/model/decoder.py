"""Our own decoder, for the families that `architecture.py` lists."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftgate.model.architecture import Architecture
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.linear import DenseLinear, Linear, make_linear
from draftgate.model.ops import BatchLayout, HeadNorms, Ops
from draftgate.model.weights import Weights

EVERY_TOKEN = slice(None)

# From a name of `matrix_shapes` to its product, and the bytes that the product reads.
MakeProduct = Callable[[str], tuple[Linear, int]]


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

    @property
    def like(self) -> Tensor:
        """Of the activations' type and device."""
        return self.final_norm

    def rope_table(self, length: int) -> Tensor:
        return self.architecture.rope_table(length)

    def new_cache(self, ops: Ops, cells: int) -> Tensor:
        return ops.new_cache(self.architecture, cells, self.like)

    def __call__(
        self,
        tokens: Tensor,
        layout: BatchLayout,
        cache: Tensor,
        ops: Ops,
        taps: tuple[int, ...],
        wanted: Tensor | slice = EVERY_TOKEN,
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """tokens: [tokens]; cache: from `ops.new_cache`; wanted: [n], indices into the tokens.

        Returns the input of `head`, [n, hidden], and the input of each layer in `taps`,
        [tokens, hidden]. Layer i's input is transformers' `hidden_states[i]`.
        """
        residual = self.embedding[tokens].to(self.final_norm.dtype)
        update, tapped = None, {}
        for index, layer in enumerate(self.layers):
            qkv = ops.norm_linear(residual, update, layer.attention_norm, layer.qkv)
            if index in taps:
                tapped[index] = residual.clone()
            qkv = qkv.view(qkv.shape[0], -1, self.architecture.head_size)
            seen = layout.unrotated if index in self.architecture.unrotated else layout
            attended = ops.attend(qkv, layer.head_norms, cache[index], seen)
            if index == self.architecture.layers - 1:  # the other tokens were only for the cache
                residual, attended = residual[wanted], attended[wanted]
                if not len(residual):
                    return residual, tapped
            update = ops.residual_linear(residual, attended, layer.attention_out)
            gated = ops.norm_gated_linear(residual, update, layer.mlp_norm, layer.gate_up)
            update = ops.residual_linear(residual, gated, layer.down)
        return ops.add_norm(residual, update, self.final_norm), tapped

    @staticmethod
    def of(weights: Weights, dtype: torch.dtype, make: MakeProduct) -> "Decoder":
        builder = _Builder(weights, dtype, make)
        return builder.around(list(builder.layers()))

    @staticmethod
    def load(
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        on_layer: Callable[[int], None] | None = None,
    ) -> "Decoder":
        """With torch's own products."""
        weights = Weights(checkpoint, device)
        builder = _Builder(weights, dtype, lambda name: make_linear(*weights.product(name), dtype))
        return builder.around(list(builder.layers(on_layer)))

    @staticmethod
    def for_one_pass(checkpoint: Checkpoint, on_layer: Callable[[int], None]) -> "Decoder":
        """In float32 on the CPU, holding one layer at a time, so that any size of model fits."""
        weights, dtype = Weights(checkpoint, torch.device("cpu")), torch.float32
        builder = _Builder(weights, dtype, lambda name: make_linear(*weights.product(name), dtype))
        return builder.around(builder.layers(on_layer))


@dataclass
class _Builder:
    weights: Weights
    dtype: torch.dtype
    make: MakeProduct
    sizes: list[int] = field(default_factory=list)

    def norm(self, name: str) -> Tensor:
        return self.weights[name].to(self.dtype)

    def product(self, name: str) -> Linear:
        linear, size = self.make(name)
        self.sizes.append(size)
        return linear

    def around(self, layers: Iterable[Layer]) -> Decoder:
        head = self.product("head")
        tied = "head" not in self.weights
        embedding = (
            head.weight if tied and isinstance(head, DenseLinear) else self.weights["embedding"]
        )
        norm = self.norm("final_norm")
        return Decoder(self.weights.architecture, embedding, layers, norm, head, sum(self.sizes))

    def layers(self, on_layer: Callable[[int], None] | None = None) -> Iterator[Layer]:
        for index in range(self.weights.architecture.layers):
            if on_layer:
                on_layer(index + 1)
            yield self.layer(index)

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
