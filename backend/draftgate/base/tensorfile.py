"""Safetensors files with a typed, versioned JSON header under the metadata key `draftgate`."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.base.files import replacing
from draftgate.base.headers import AnyHeader, Header, parse_header

_KEY = "draftgate"


def write_tensors(path: Path, header: Header, tensors: dict[str, Tensor]) -> None:
    """tensors: any shapes."""
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {_KEY: header.model_dump_json()}))


def read_tensors(path: Path, kind: type[AnyHeader]) -> tuple[AnyHeader, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = parse_header(kind, (file.metadata() or {}).get(_KEY, ""), path)
            return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read {path} as safetensors: {error}") from error
