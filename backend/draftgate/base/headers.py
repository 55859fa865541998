"""The typed, versioned JSON header that opens each of our stored formats."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from draftgate.base.errors import SetupError, quoted


class Header(BaseModel):
    """A subclass sets the defaults of both fields: the format's name, and the version that it writes."""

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
    if content.get("version") not in range(1, version + 1):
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
