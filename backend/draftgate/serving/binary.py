"""Finds a `tritonserver`: the one on PATH, or else the one inside NVIDIA's nvidia-pytriton wheel."""

import os
import shutil
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from draftgate.base.errors import SetupError, require_extra


def triton_command(scratch: Path) -> tuple[list[str], dict[str, str]]:
    """Return the start of Triton's command line, and its environment. `scratch` must outlive it."""
    # The Python backend's stub ignores PYTHONPATH, and takes the environment of the first python3.
    environment = os.environ | {"PATH": _prepended("PATH", Path(sys.executable).parent)}
    if found := shutil.which("tritonserver"):
        return [found], environment

    require_extra("server", "pytriton")
    package = Path(str(distribution("nvidia-pytriton").locate_file("pytriton")))
    server = package / "tritonserver"
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    stub = server / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise SetupError(f"nvidia-pytriton has no backend for Python {version}; use 3.11 or 3.12")
    if not np.__version__.startswith("1."):
        raise SetupError("nvidia-pytriton's server crashes under NumPy 2: pip install 'numpy<2'")

    # The wheel keeps the stub apart from the backend, and site-packages may be read-only.
    backend = scratch / "backends" / "python"
    shutil.copytree(server / "backends" / "python", backend)
    shutil.copy(stub, backend)
    libraries = package.parent / "nvidia_pytriton.libs", Path(sysconfig.get_config_var("LIBDIR"))
    environment["LD_LIBRARY_PATH"] = _prepended("LD_LIBRARY_PATH", *libraries)
    return [
        str(server / "bin" / "tritonserver"),
        f"--backend-directory={backend.parent}",
    ], environment


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
