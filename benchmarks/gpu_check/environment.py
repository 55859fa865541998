"""Makes a temporary environment: the carried wheels, then the checkout, then the host's packages.

Setting PYTHONPATH would not be enough, because Triton's Python processes ignore it.
"""

import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.wheels import CHECKOUT

_CARRIED_MODULES = ("pydantic", "tenacity", "tritonclient", "rapidjson", "grpc")


def create(folder: Path, wheels: Path) -> Path:
    """Create the environment and return its Python. Nothing is fetched, and the host's is unchanged."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if missing := [module for module in _CARRIED_MODULES if find_spec(module) is None]:
        _install(wheels, packages, missing)
    hosts = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lines = [str(CHECKOUT / source) for source in ("backend", "build_engines", "loadtest")]
    # Unlike a plain path, addsitedir also follows the host's own .pth files.
    lines += [f"import site; site.addsitedir({host!r})" for host in hosts + site.getsitepackages()]
    (packages / "gpu_check.pth").write_text("\n".join(lines) + "\n")
    return folder / "bin" / "python"


def _install(wheels: Path, packages: Path, missing: list[str]) -> None:
    files = sorted(wheels.glob("*.whl"))
    if not files:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}, and {wheels} has no wheels. "
            "Run `make gpu-wheels` on a machine with a network, and bring that folder."
        )
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--no-index"]
    command += ["--no-deps", "--no-compile", "--disable-pip-version-check", f"--target={packages}"]
    result = subprocess.run([*command, *files], capture_output=True, text=True)
    if result.returncode:
        sys.exit(
            f"{result.stderr}The wheels in {wheels} do not install in {sys.executable}. "
            "`make gpu-wheels` gathers them for Python 3.12 on x86-64."
        )
