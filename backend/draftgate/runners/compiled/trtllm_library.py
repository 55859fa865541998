"""Finds TensorRT-LLM, and checks its version and the GPU.

The library pins an older torch and transformers than ours. So it is installed in a separate environment,
and this process never imports it.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import torch

from draftgate.base.errors import SetupError
from draftgate.runners.compiled.built import describe_gpu
from draftgate.runners.compiled.manifest import LibraryVersion

PYTHON_VARIABLE = "DRAFTGATE_TRTLLM_PYTHON"

_INSTALL = (
    "Run `python3.12 -m venv .venv-trtllm && .venv-trtllm/bin/pip install 'WHEEL_OR_CHECKOUT[trtllm]'` "
    f"with the path of draftgate's, and set {PYTHON_VARIABLE} to the full path of .venv-trtllm/bin/python."
)
# From the metadata, because importing the library takes many seconds and starts MPI.
_PRINT_VERSION = "from importlib.metadata import version; print(version('tensorrt_llm'))"
_TAIL_BYTES, _TAIL_LINES = 4096, 20


class GpuInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    free_bytes: int
    onward: int  # how many GPUs there are from this one on


@dataclass(frozen=True)
class Installation:
    python: str

    def script(self, path: Path) -> list[str]:
        # Isolated, or the script's neighbours (build.py, for one) would shadow real packages.
        return [self.python, "-I", str(path)]

    def program(self, name: str) -> str:
        beside = Path(self.python).parent / name
        return str(beside) if beside.is_absolute() and beside.exists() else name

    def library(self) -> LibraryVersion:
        """Returns the installed version. Raises SetupError unless it is 1.2.x."""
        command = [self.python, "-I", "-c", _PRINT_VERSION]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, env=environment())
        except OSError as error:
            raise SetupError(f"cannot run {self.python}: {error.strerror}. {_INSTALL}") from error
        if answer.returncode:
            raise SetupError(f"TensorRT-LLM is not installed for {self.python}. {_INSTALL}")
        library = LibraryVersion(name="tensorrt-llm", version=answer.stdout.strip())
        release = tuple(map(int, re.findall(r"\d+", library.version)[:2]))
        if release != (1, 2):
            reason = (
                "1.3 removed trtllm-build and its engines"
                if release > (1, 2)
                else "the executor's interface changes between releases"
            )
            raise SetupError(
                f"{self.python} has {library}, and draftgate needs 1.2.x: {reason}. {_INSTALL}"
            )
        return library


def installation() -> Installation:
    return Installation(os.path.expanduser(os.environ.get(PYTHON_VARIABLE) or "python3"))


def environment() -> dict[str, str]:
    """Our environment variables, without those that would make the child import our packages."""
    ours = ("PYTHONPATH", "PYTHONHOME")
    return {name: value for name, value in os.environ.items() if name not in ours}


def inspect_gpu(device: torch.device) -> GpuInfo:
    name = describe_gpu(device)
    if name is None:
        raise SetupError(
            f"TensorRT-LLM builds and runs on a GPU only, and the device is {device}. "
            "Use the GPU that will serve, or --runtime torch."
        )
    return GpuInfo(
        name,
        torch.cuda.get_device_capability(device),
        torch.cuda.mem_get_info(device)[0],
        torch.cuda.device_count() - device.index,
    )


def tail(log: IO[bytes]) -> str:
    """The log's last lines. It does not seek, because the writing process shares the file offset."""
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    text = os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace")
    return "\n".join(text.splitlines()[-_TAIL_LINES:])
