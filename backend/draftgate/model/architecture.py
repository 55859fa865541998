"""The facts about a model that the decoder needs, taken from its transformers config."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftgate.base.errors import SetupError

FAMILIES = ("llama", "qwen2", "qwen3")
# The other kinds change their frequencies as a sequence grows, which would outdate a cache.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int  # rows of the output head, which may be padded past the tokenizer
    context: int
    norm_eps: float
    tied_head: bool
    biased: frozenset[str]  # the projections that have a bias
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @classmethod
    def from_config(cls, config: Any, name: str) -> Self:
        rope = config.rope_parameters
        unsupported = {
            "quantized weights": getattr(config, "quantization_config", None),
            "sliding-window attention": getattr(config, "use_sliding_window", False),
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
            f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in _ROPE_TYPES,
            "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        }
        for feature, present in unsupported.items():
            if present:
                raise SetupError(f"{name} uses {feature}, which draftgate does not support")

        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, head_size, 2).float() / head_size
            frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        biased = {"q_proj", "k_proj", "v_proj"} if config.model_type == "qwen2" else set()
        if getattr(config, "attention_bias", False) and config.model_type != "qwen2":
            biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
        if getattr(config, "mlp_bias", False) and config.model_type == "llama":
            biased |= {"gate_proj", "up_proj", "down_proj"}
        return cls(
            family=config.model_type,
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            vocab_size=config.vocab_size,
            context=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            biased=frozenset(biased),
            rope_frequencies=tuple(frequencies.tolist()),
            rope_scale=scale,
        )

    @property
    def head_norms(self) -> bool:
        return self.family == "qwen3"

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size

    def tap(self, layer: int | None) -> int:
        """An absolute index into transformers' `hidden_states`, which has layers + 1 entries.

        The default is four fifths of the way up. The last entry is no layer's input, and is refused.
        """
        if layer is None:
            return min(round(0.8 * self.layers), self.layers - 1)
        index = layer + self.layers + 1 if layer < 0 else layer
        if not 0 <= index < self.layers:
            raise SetupError(
                f"the layer must be from 0 to {self.layers - 1}, or from {-self.layers - 1} to -2; "
                f"got {layer}"
            )
        return index

    def rope_table(self, length: int) -> Tensor:
        """[length, 2, head_size / 2]: each position's cosines, then its sines."""
        angles = torch.outer(
            torch.arange(length).float(), torch.tensor(self.rope_frequencies, dtype=torch.float32)
        )
        return torch.stack([angles.cos(), angles.sin()], 1) * self.rope_scale

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint must hold, by its Hugging Face name."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        if self.head_norms:
            layer |= {"self_attn.q_norm": (self.head_size,), "self_attn.k_norm": (self.head_size,)}
        shapes: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (self.vocab_size, hidden),
            "model.norm.weight": (hidden,),
        }
        if not self.tied_head:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        for index in range(self.layers):
            for part, shape in layer.items():
                shapes[f"model.layers.{index}.{part}.weight"] = shape
                if part.rpartition(".")[2] in self.biased:
                    shapes[f"model.layers.{index}.{part}.bias"] = shape[:1]
        return shapes
