"""Writes files atomically, so that an interruption leaves the old file or the new one, never a part."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftgate.base.errors import SetupError

CACHE_VARIABLE = "DRAFTGATE_CACHE"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which is renamed to `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)


def cache_folder() -> Path:
    """The folder for compiled kernels and quantised weights, which can always be made again."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "draftgate").expanduser()
