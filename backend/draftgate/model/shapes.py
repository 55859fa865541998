"""Named shapes: real models' dimensions with seeded random weights, for timing without a download."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config

from draftgate.model.checkpoint import Checkpoint


class NamedShape(NamedTuple):
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    tied_head: bool
    head_size: int = 128
    vocab_size: int = 151_936


SHAPES = {
    "qwen3-0.6b": NamedShape(28, 1024, 3072, 16, 8, tied_head=True),
    "qwen3-8b": NamedShape(36, 4096, 12288, 32, 8, tied_head=False),
    "toy-draft": NamedShape(1, 32, 64, 2, 1, tied_head=True, head_size=16, vocab_size=1024),
    "toy-target": NamedShape(2, 64, 128, 4, 2, tied_head=False, head_size=16, vocab_size=1024),
}

_POOL_SIZE = 4_194_301  # a prime, so that no two rows of a matrix start at the same place in it
_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def config_of_shape(shape: NamedShape) -> Any:
    return Qwen3Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.mlp_size,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.tied_head,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )


@dataclass
class RandomTensors:
    seed: str
    shapes: dict[str, tuple[int, ...]]

    @cached_property
    def _pool(self) -> Tensor:
        """Weights are cut from this pool. That is fast, and gives the same values on every device."""
        generator = torch.Generator().manual_seed(zlib.crc32(self.seed.encode()))
        return (torch.randn(_POOL_SIZE, generator=generator) * 0.02).bfloat16()

    def read(self, key: str, rows: int | None = None, device: torch.device | None = None) -> Tensor:
        shape = (rows or self.shapes[key][0], *self.shapes[key][1:])
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16, device=device)
        size = math.prod(shape)
        pool = self._pool.to(device).roll(zlib.crc32(key.encode()) % _POOL_SIZE)
        return pool[:size].repeat(-(-size // _POOL_SIZE))[:size].view(shape)


class RandomCheckpoint(Checkpoint):
    random = True

    def __init__(self, name: str) -> None:
        super().__init__(name, config_of_shape(SHAPES[name]))
        self._tensors = RandomTensors(name, self.architecture.tensor_shapes())

    def tensor(self, name: str, device: torch.device, rows: int | None = None) -> Tensor:
        return self._tensors.read(name, rows, device)

    def fetch(self) -> None:
        """There is nothing to download."""

    def load_tokenizer(self) -> Any:
        """A tokenizer that encodes text byte by byte, and decodes any other id as a made-up word."""
        size = self.architecture.vocab_size
        tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
        backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE
        )
