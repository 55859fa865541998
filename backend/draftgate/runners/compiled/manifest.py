"""manifest.json: what an engine was built from, what it was built for, and its expected outputs."""

import hashlib
import shlex
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from draftgate.base.errors import SetupError
from draftgate.base.files import replacing
from draftgate.base.headers import Header, parse_header

FILE_NAME = "manifest.json"
GRAPH_FILE, PLAN_FILE = "model.onnx", "model.plan"


class LibraryVersion(BaseModel, frozen=True):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class ShapeLimits(BaseModel, frozen=True):
    """The largest shapes that the engine takes."""

    max_batch_size: int = Field(ge=1)
    max_model_len: int = Field(ge=1)
    prefill_tokens: int = Field(ge=1)  # in one pass
    verify_tokens: int = Field(ge=1)  # in one row: the largest k, plus 1


class ProbeReference(BaseModel):
    """The outputs that `probe.run_probe` should give, computed by plain torch in float32."""

    logit_ids: list[int]  # a sample of the vocabulary
    logits: list[list[float]]
    hidden_ids: list[int] = []
    hidden: list[list[float]] = []


class BuildSpec(BaseModel, frozen=True):
    """Everything that determines a build. An engine whose manifest matches is up to date."""

    runtime: Literal["tensorrt", "trtllm", "onnx"]
    fingerprint: str
    library: LibraryVersion
    gpu: str | None  # None if the engine is portable between GPUs
    dtype: Literal["float32", "float16", "bfloat16"]
    ranges: ShapeLimits
    hidden_layer: int | None = None
    tensor_parallel: int = Field(1, ge=1)
    fp8: bool = False


class Manifest(Header, BuildSpec):
    format: str = "engine-manifest"
    version: int = 1
    checkpoint: str
    files: dict[str, str]  # each file's SHA-256, by its name
    reference: ProbeReference
    build_arguments: list[str]  # of draftgate-build, without --out

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            return parse_header(cls, path.read_bytes(), path)
        except OSError as error:
            raise SetupError(
                f"cannot read {path}: {error.strerror}. --engines takes the --out of draftgate-build."
            ) from error

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as partial:
            partial.write_text(self.model_dump_json())

    def matches(self, recipe: BuildSpec) -> bool:
        return all(getattr(self, name) == value for name, value in recipe)

    def damaged_file(self, folder: Path) -> str | None:
        changed = (name for name, sha in self.files.items() if digest_of(folder / name) != sha)
        return next(changed, None)

    def rebuild_command(self, engines: Path, **changes: object) -> str:
        """`changes` are flags to replace, as max_model_len=8192, or force=None for a switch."""
        flags = {f"--{name.replace('_', '-')}": value for name, value in changes.items()}
        kept = [each for each in self.build_arguments if each.partition("=")[0] not in flags]
        changed = [flag if value is None else f"{flag}={value}" for flag, value in flags.items()]
        return shlex.join(["draftgate-build", *kept, *changed, f"--out={engines}"])


def digest_of(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
