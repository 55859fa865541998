"""Safetensors files with a typed, versioned JSON header under the metadata key `draftgate`."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from draftgate.errors import SetupError, quoted
from draftgate.files import replacing

_KEY = "draftgate"


class Header(BaseModel):
    """A subclass gives both fields their defaults: its name, and the version that it writes."""

    model_config = ConfigDict(frozen=True)

    format: str
    version: int


AnyHeader = TypeVar("AnyHeader", bound=Header)


def parse_header(kind: type[AnyHeader], text: str | bytes, path: Path) -> AnyHeader:
    name, version = (kind.model_fields[field].default for field in ("format", "version"))
    try:
        content: Any = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != name:
        raise SetupError(f"{path} is not a draftgate {name} file")
    if content.get("version") != version:
        raise SetupError(
            f"{path} has {name} version {quoted(content.get('version'))}, and this draftgate "
            f"reads version {version}. Upgrade draftgate."
        )
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise SetupError(f"{path} is damaged: {field}: {fault['msg']}") from None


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
