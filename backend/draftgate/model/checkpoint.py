"""What a model is made from, wherever it comes from."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from draftgate.model.architecture import Architecture

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class Checkpoint(ABC):
    random = False

    def __init__(self, name: str, config: Any) -> None:
        self.name = name
        self.config = config
        self.architecture = Architecture.from_config(config, name)

    @abstractmethod
    def tensor(self, name: str, device: torch.device, rows: int | None = None) -> Tensor:
        """One of `architecture.tensor_shapes()`, or its first rows, in the dtype it is stored in."""

    @abstractmethod
    def load_tokenizer(self) -> Any: ...

    @abstractmethod
    def fetch(self) -> None:
        """Download and check the weights now, and not at their first use."""

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_tokenizer()

    @cached_property
    def vocab_size(self) -> int:
        """The tokenizer's real ids. The output head may have more rows."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @property
    def generation_config(self) -> dict[str, Any]:
        return {}

    @property
    def eos_ids(self) -> frozenset[int]:
        listed = self.generation_config.get("eos_token_id")
        named = self.config.eos_token_id, self.tokenizer.eos_token_id, listed
        return frozenset().union(*map(_as_ids, named))

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What its makers advise, as request settings."""
        config = self.generation_config
        names = _SAMPLING if config.get("do_sample", "temperature" in config) else ()
        given = {name: config.get(name) for name in (*names, "repetition_penalty")}
        usual = {"temperature": 1.0} if names else {}
        return usual | {name: value for name, value in given.items() if value is not None}

    @property
    def revision(self) -> str | None:
        """Changes whenever any weight may have, for caches. None if they are not worth caching."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights whatever their folder, sharding or width of float.

        It reads the first row of every tensor, which tells fine-tunes apart in a moment. It is a
        guard against mistakes, not against tampering.
        """
        digest = hashlib.sha256()
        for name, shape in sorted(self.architecture.tensor_shapes().items()):
            sample = self.tensor(name, torch.device("cpu"), rows=1)
            digest.update(f"{name}{shape}".encode())
            digest.update(sample.bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]


def _as_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or [])
