"""Checkpoints in Hugging Face's format."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from draftgate.base.errors import SetupError
from draftgate.model.architecture import EMBEDDING, FAMILIES, HEAD, Architecture
from draftgate.model.checkpoint import Checkpoint, digest_of
from draftgate.model.expansion import UNUSED_SCALES, expander, quantized_modules
from draftgate.model.families import model_class, read_config
from draftgate.model.shapes import SHAPES, RandomCheckpoint
from draftgate.model.stored_tensors import check_tensors, check_unused
from draftgate.model.tensor_files import ModelLocation, TensorFiles, locate, read_json


class StoredCheckpoint(Checkpoint):
    """Downloads weights at their first use, so that an unsupported model is refused beforehand."""

    def __init__(self, location: ModelLocation) -> None:
        name, self.folder = location.name, location.folder
        self._written = config_of(self.folder, name)
        if is_head_config(self._written):
            raise SetupError(f"{name} is a draft head, which can only be the --draft")
        quantization = self._written.get("quantization_config")
        self._expand = expander(quantization, name) if quantization else None
        self.quantized_by = quantization["quant_method"] if quantization else None
        plain = {key: each for key, each in self._written.items() if key != "quantization_config"}
        config = read_config(plain, name)
        if config.model_type not in FAMILIES:
            model_class(config, name)
        super().__init__(name, config, location.commit)

    @cached_property
    def architecture(self) -> Architecture:
        stated = Architecture.from_config(self.config, self.name)
        shape = replace(stated, tied_head=stated.tied_head and not self.has_own_head)
        expected = shape.tensor_shapes()
        found = dict(self._shapes)
        if shape.tied_head:
            found = {EMBEDDING if key == HEAD else key: each for key, each in found.items()}
        check_tensors(self.name, expected, found)
        check_unused(self.name, found.keys() - expected.keys(), expected, self._read)
        return shape

    @cached_property
    def has_own_head(self) -> bool:
        """A merged fine-tune may store an output head although its config says that it is tied."""
        both = {EMBEDDING, HEAD} <= self._shapes.keys()
        return both and not torch.equal(*(self._read(each).float() for each in (EMBEDDING, HEAD)))

    def all_tensors(self) -> dict[str, Tensor]:
        stored = self._files.read_all()
        return {
            key: self._read(key) if shape is None else self._unscaled(key, stored[key])
            for key, shape in self._shapes.items()
            if key.rpartition(".")[2] not in UNUSED_SCALES
        }

    def tensor(self, name: str, device: torch.device, rows: int | None = None) -> Tensor:
        only_head = name == EMBEDDING and name not in self._shapes
        return self._read(HEAD if only_head else name, rows).to(device, copy=True)

    def fetch(self) -> None:
        _ = self._files if self.unsupported_feature else self.architecture

    def load_tokenizer(self) -> Any:
        if not any((self.folder / f"tokenizer.{kind}").exists() for kind in ("json", "model")):
            raise SetupError(f"{self.name} has no tokenizer.json")
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            # A tokenizer class imposes its own pre-tokenizer. That is wrong for a checkpoint that names one
            # class and has another's vocabulary, as DeepSeek-R1's Llama distillations do.
            ids = tokenizer.encode("a b", add_special_tokens=False)
            spaced = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if spaced.strip() != "a b" and (self.folder / "tokenizer.json").exists():
                return PreTrainedTokenizerFast.from_pretrained(self.folder)
        except Exception as error:  # tokenizers raises plain Exception
            raise SetupError(f"cannot load the tokenizer of {self.name}: {error}") from error
        return tokenizer

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    @cached_property
    def fingerprint(self) -> str:
        if not (self.unsupported_feature or self._expand):
            return super().fingerprint
        return digest_of(self._files.shapes, lambda key: self._files.read(key, 1))

    @cached_property
    def revision(self) -> str:
        written = [(each.st_size, each.st_mtime_ns) for each in map(Path.stat, self._files.paths)]
        return hashlib.sha256(repr((self.fingerprint, written, self._written)).encode()).hexdigest()

    @cached_property
    def _stated_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that the config implies. Unlike `architecture`, this reads no tensors."""
        return Architecture.from_config(self.config, self.name).tensor_shapes()

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self.source)

    @cached_property
    def _quantized(self) -> dict[str, list[str]]:
        modules = quantized_modules(self._files.shapes)
        if modules and not self._expand:
            raise SetupError(f"{self.name} has quantised weights, and no quantization_config")
        return modules

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Each tensor's shape, by its unquantised name. A quantised weight's shape is None."""
        parts = {f"{module}.{each}" for module, own in self._quantized.items() for each in own}
        plain = {key: shape for key, shape in self._files.shapes.items() if key not in parts}
        return {**plain, **dict.fromkeys(f"{module}.weight" for module in self._quantized)}

    def _read(self, name: str, rows: int | None = None) -> Tensor:
        if self._shapes[name] is not None:
            return self._unscaled(name, self._files.read(name, rows))
        assert self._expand
        module = name.removesuffix(".weight")
        parts = {each: self._files.read(f"{module}.{each}") for each in self._quantized[module]}
        try:
            weight = self._expand(module, parts)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            problem = f"{module} is not stored as its quantization_config says: {error!r}"
            raise SetupError(f"{self.name}: {problem}") from error
        if not self.unsupported_feature:
            expected = self._stated_shapes.get(name, weight.shape)
            check_tensors(self.name, {name: expected}, {name: weight.shape})
        return weight[:rows].to(self.stored_dtype)

    def _unscaled(self, name: str, tensor: Tensor) -> Tensor:
        """tensor: any shape. Refuses an FP8 tensor for which no scales were found."""
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise SetupError(
                f"{self.name} stores {name} in an FP8 layout that draftgate does not read"
            )
        return tensor


def config_of(folder: Path, name: str) -> dict[str, Any]:
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise SetupError(
            f"{name} is a LoRA adapter. Merge it into its base model with PEFT's "
            "merge_and_unload(), save the result, and serve that folder"
        )
    return read_json(folder / "config.json")


def is_head_config(written: dict[str, Any]) -> bool:
    named = f"{written.get('architectures')} {written.get('speculators_model_type')}"
    return "eagle" in named.lower() or "draft_vocab_size" in written


def open_checkpoint(name: str) -> Checkpoint:
    """`name` is a named shape, a folder, or owner/model with or without @REVISION."""
    if name in SHAPES and not Path(name).is_dir():
        return RandomCheckpoint(name)
    return StoredCheckpoint(locate(name))
