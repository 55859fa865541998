"""Checkpoints in Hugging Face's format, from a folder or the hub. Only safetensors are read."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from draftgate.base.errors import SetupError, quoted
from draftgate.model.architecture import FAMILIES
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.shapes import SHAPES, RandomCheckpoint

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS = "model*.safetensors"


class StoredCheckpoint(Checkpoint):
    """Weights are fetched on first use, so that a wrong model is refused before its download."""

    def __init__(self, name: str) -> None:
        self.folder = _fetch(name, _SMALL_FILES)
        family = _read_json(self.folder / "config.json").get("model_type")
        if family not in FAMILIES:
            raise SetupError(
                f"{name} has the architecture {quoted(family)}; draftgate runs {', '.join(FAMILIES)}"
            )
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # transformers' validators raise classes of their own
            raise SetupError(f"{name} has an invalid config.json: {error}") from error
        super().__init__(name, config)

    def tensor(self, name: str, device: torch.device, rows: int | None = None) -> Tensor:
        # Opened each time: a mapping that stayed open would keep the whole file resident.
        with safe_open(self.files[name], "pt") as file:
            tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[:rows]
        return tensor.to(device, copy=True)

    def fetch(self) -> None:
        self.files  # noqa: B018 (reading it is what downloads)

    def load_tokenizer(self) -> Any:
        if not any((self.folder / f"tokenizer.{kind}").exists() for kind in ("json", "model")):
            raise SetupError(f"{self.name} has no tokenizer.json")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises plain Exception
            raise SetupError(f"cannot load the tokenizer of {self.name}: {error}") from error

    @property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return _read_json(path) if path.exists() else {}

    @cached_property
    def revision(self) -> str:
        states = [path.stat() for path in sorted(set(self.files.values()))]
        written = [(state.st_size, state.st_mtime_ns) for state in states]
        facts = self.fingerprint, written, _read_json(self.folder / "config.json")
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @cached_property
    def files(self) -> dict[str, Path]:
        """Each tensor's file, after checking that all are there in the right shapes."""
        paths = sorted(_fetch(self.name, [_WEIGHTS]).glob(_WEIGHTS))
        index = self.folder / "model.safetensors.index.json"
        if index.exists():  # it tells this save's shards from an earlier one's
            shards = set(_read_json(index).get("weight_map", {}).values())
            paths = [path for path in paths if path.name in shards] or paths
        if not paths:
            raise SetupError(f"{self.name} has no {_WEIGHTS}; pickled weights are never loaded")
        files, shapes = {}, {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        files[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from error
        for name, shape in self.architecture.tensor_shapes().items():
            if shapes.get(name) != shape:
                found = f"it has the shape {shapes[name]}" if name in shapes else "it is missing"
                raise SetupError(f"{self.name}: config.json implies {name} of {shape}, but {found}")
        return files


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _fetch(name: str, patterns: list[str]) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise SetupError(
            f"{quoted(name, 200)} is not a folder, a named shape, or a hub name like owner/model"
        )
    try:
        # Only weights take long enough to deserve a progress bar.
        bars = None if _WEIGHTS in patterns else _NoBar
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bars))
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"{name} is not a folder, and the hub did not give it: {reason}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def open_checkpoint(name: str) -> Checkpoint:
    if name in SHAPES and not Path(name).is_dir():
        return RandomCheckpoint(name)
    return StoredCheckpoint(name)
