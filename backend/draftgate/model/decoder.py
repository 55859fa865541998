"""The decoder that Llama, Qwen2 and Qwen3 share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from draftgate.model.architecture import Architecture
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.linear import Linear, make_linear
from draftgate.model.ops import HeadNorms, Layout, Ops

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
    layers: list[Layer]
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
            normed = ops.add_norm(residual, update, layer.attention_norm)
            if index in taps:
                tapped.append(residual.clone())
            qkv = layer.qkv(normed).unflatten(1, (-1, self.architecture.head_size))
            update = layer.attention_out(ops.attend(qkv, layer.head_norms, cache[index], layout))
            normed = ops.add_norm(residual, update, layer.mlp_norm)
            update = layer.down(ops.gate(layer.gate_up(normed)))
        return ops.add_norm(residual, update, self.final_norm), torch.cat(tapped, 1) if tapped else None

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        on_layer: Callable[[int], None] = lambda loaded: None,
    ) -> Self:
        architecture = checkpoint.architecture
        names = architecture.tensor_shapes()
        sizes: list[int] = []

        def norm(name: str) -> Tensor:
            return checkpoint.tensor(f"{name}.weight", device).to(dtype)

        def stacked(parts: list[str]) -> Tensor:
            return torch.cat([checkpoint.tensor(part, device) for part in parts])

        def product(prefix: str, *projections: str) -> Linear:
            """Projections of the same input become one matrix."""
            weights = [f"{prefix}.{projection}_proj.weight" for projection in projections]
            biases = [f"{prefix}.{projection}_proj.bias" for projection in projections]
            bias = stacked(biases) if biases[0] in names else None
            linear, size = make_linear(stacked(weights), bias, dtype)
            sizes.append(size)
            return linear

        def layer(index: int) -> Layer:
            base = f"model.layers.{index}"
            attention, mlp = f"{base}.self_attn", f"{base}.mlp"
            head_norms = None
            if architecture.head_norms:
                head_norms = HeadNorms(norm(f"{attention}.q_norm"), norm(f"{attention}.k_norm"))
            return Layer(
                norm(f"{base}.input_layernorm"),
                product(attention, "q", "k", "v"),
                head_norms,
                product(attention, "o"),
                norm(f"{base}.post_attention_layernorm"),
                product(mlp, "gate", "up"),
                product(mlp, "down"),
            )

        embedding = checkpoint.tensor("model.embed_tokens.weight", device)
        if device.type == "cuda":
            embedding = embedding.to(dtype)  # so that a tied head shares its memory
        head, head_bytes = make_linear(
            embedding if architecture.tied_head else checkpoint.tensor("lm_head.weight", device),
            None,
            dtype,
        )
        layers = []
        with ThreadPoolExecutor(min(_PACKING_THREADS, torch.get_num_threads())) as pool:
            for loaded in pool.map(layer, range(architecture.layers)):
                layers.append(loaded)
                on_layer(len(layers))
        return cls(architecture, embedding, layers, norm("model.norm"), head, sum(sizes) + head_bytes)
