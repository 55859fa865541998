"""One model's build job, and the interface of the toolchain that carries it out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from draftgate.base.progress import Report
from draftgate.model.checkpoint import Checkpoint
from draftgate.runners.compiled.manifest import LibraryVersion, ShapeLimits


@dataclass(frozen=True)
class BuildJob:
    role: str  # draft or target
    checkpoint: Checkpoint
    dtype: str
    ranges: ShapeLimits
    hidden_layer: int | None = None
    tensor_parallel: int = 1
    fp8: bool = False


class Toolchain(Protocol):
    def platform(self, job: BuildJob) -> tuple[LibraryVersion, str | None]:
        """Return the library, and the GPU that the engine will be tied to. Raise if it cannot build."""

    def describe(self, job: BuildJob, folder: Path) -> list[str]:
        """Return a line for each step, for --dry-run. This needs neither the library nor the weights."""

    def build(self, job: BuildJob, folder: Path, report: Report) -> None:
        """Write the engine's files, and nothing else, into an empty folder."""
