"""Finds TensorRT or TensorRT-RTX, and checks that its version supports the graph and the GPU."""

import importlib
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from draftgate.base.errors import SetupError, pip_command
from draftgate.runners.compiled.manifest import LibraryVersion

# The first releases that have the cache-update, rotary and attention layers.
_OLDEST = {"tensorrt": (10, 15), "tensorrt-rtx": (1, 4)}
_HOPPER = (9, 0)
_RTX_WITHOUT_HOPPER = (1, 7)


@cache
def _logger(api: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    return api.Logger(api.Logger.ERROR)


@dataclass(frozen=True)
class TensorRT:
    api: Any
    library: LibraryVersion

    @classmethod
    def find(cls) -> Self:
        for name, oldest in _OLDEST.items():
            module = name.replace("-", "_")
            if importlib.util.find_spec(module) is None:
                continue
            try:
                api = importlib.import_module(module)
            except (ImportError, OSError) as error:
                raise SetupError(f"{name} is installed, but does not load: {error}") from error
            found = cls(api, LibraryVersion(name=name, version=api.__version__))
            if found.release < oldest:
                raise SetupError(
                    f"{found.library} is too old: the graph needs {oldest[0]}.{oldest[1]} or newer. "
                    f"Run {pip_command(name)}, or use --runtime torch."
                )
            return found
        raise SetupError(
            f"TensorRT is not installed. Run {pip_command('tensorrt')}, or "
            f"{pip_command('tensorrt-rtx')} for an RTX card or to build without a GPU."
        )

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.library.version)[:2]))

    @property
    def logger(self) -> Any:
        return _logger(self.api)

    @property
    def is_rtx(self) -> bool:
        return self.library.name == "tensorrt-rtx"

    def check_gpu(self, capability: tuple[int, int], dtype: str) -> None:
        gpu = f"this GPU (sm_{capability[0]}{capability[1]})"
        if capability < (7, 5):
            raise SetupError(f"{self.library} does not support {gpu}. Use --runtime torch.")
        if capability < (8, 0) and dtype == "bfloat16":
            raise SetupError(f"{gpu} has no bfloat16. Build with --dtype float16.")
        # A portable TensorRT-RTX plan starts at Ampere.
        dropped = capability == _HOPPER and self.release >= _RTX_WITHOUT_HOPPER
        if self.is_rtx and (capability < (8, 0) or dropped):
            raise SetupError(
                f"{self.library} does not support {gpu}. Run {pip_command('tensorrt')}, and build again."
            )
