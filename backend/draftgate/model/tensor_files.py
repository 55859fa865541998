"""Reads a model's files from a folder or the Hugging Face hub. Weights must be safetensors."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from draftgate.base.errors import SetupError, quoted
from draftgate.base.options import split_revision

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS = "model*.safetensors"


class TensorFiles:
    """A checkpoint's safetensors files. Constructing this downloads them."""

    def __init__(self, name: str) -> None:
        folder = _fetch(name, [_WEIGHTS])
        self.paths = sorted(folder.glob(_WEIGHTS))
        index = folder / "model.safetensors.index.json"
        if index.exists():  # the index excludes shards left over from an earlier save
            shards = set(read_json(index).get("weight_map", {}).values())
            self.paths = [path for path in self.paths if path.name in shards] or self.paths
        if not self.paths:
            raise SetupError(f"{name} has no {_WEIGHTS}; pickled weights are never loaded")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._path_of: dict[str, Path] = {}
        for path in self.paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self._path_of[key] = path
                        self.shapes[key] = tuple(file.get_slice(key).get_shape())
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from error

    def read(self, key: str, rows: int | None = None) -> Tensor:
        """Reads a tensor, or only its first `rows`. The result may be memory-mapped."""
        # Opened each time: a mapping that stayed open would keep the whole file resident.
        with safe_open(self._path_of[key], "pt") as file:
            whole = rows is None or not self.shapes[key]
            return file.get_tensor(key) if whole else file.get_slice(key)[:rows]

    def read_all(self) -> dict[str, Tensor]:
        """Returns every tensor, memory-mapped with one mapping for each file."""
        return {key: each for path in self.paths for key, each in load_file(path).items()}


class ModelLocation(NamedTuple):
    name: str  # the model's name, without @REVISION
    folder: Path  # which holds the configs and the tokenizer
    commit: str | None  # None for a local folder


def locate(name: str) -> ModelLocation:
    """Downloads everything but the weights."""
    folder = _fetch(name, _SMALL_FILES)
    # The hub's cache names each snapshot's folder by its commit.
    commit = None if Path(name).expanduser().is_dir() else folder.name
    return ModelLocation(split_revision(name)[0], folder, commit)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


class HubUnreachableError(SetupError):
    """The download failed, but the model may well exist."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _fetch(name: str, patterns: list[str]) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    repository, revision = split_revision(name)
    if name.startswith(("/", ".", "~")) or repository.count("/") != 1:
        raise SetupError(
            f"{quoted(name, 200)} is not a folder, a named shape, or a hub name like owner/model"
        )
    try:
        # Only weights take long enough to deserve a progress bar.
        bars = None if _WEIGHTS in patterns else _NoBar
        snapshot = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, tqdm_class=bars
        )
        return Path(snapshot)
    except RevisionNotFoundError as error:
        raise SetupError(f"{repository} has no commit, tag or branch {quoted(revision)}") from error
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        kind = SetupError if isinstance(error, RepositoryNotFoundError) else HubUnreachableError
        raise kind(f"{name} is not a folder, and the hub did not give it: {reason}") from error
