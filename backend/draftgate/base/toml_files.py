"""Reads the files that an operator writes by hand."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from draftgate.base.errors import RequestError, SetupError, quoted

T = TypeVar("T")


def read_toml(path: Path, kind: str, parse: Callable[[dict[str, Any]], T]) -> T:
    """Raises SetupError, with the file's name and the cause. `parse` raises RequestError."""
    try:
        text = path.read_text("utf-8-sig")
        if "\0" in text:  # UTF-16 with no byte-order mark
            raise UnicodeError
        content = tomllib.loads(text)
        if content.get("version", 1) != 1:
            problem = f"this draftgate reads version 1, not {quoted(content['version'])}"
            raise RequestError("version", problem)
        return parse(content)
    except UnicodeError:
        raise SetupError(f"{kind} {path} is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, RequestError) as error:
        raise SetupError(f"{kind} {path}: {error}") from error
