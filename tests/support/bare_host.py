"""A stand-in for a GPU host with no network, made of packages that are installed here."""

import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

# As in docs/gpu-check.md.
HOST = (
    *("torch", "triton", "transformers", "pytest", "pip"),
    *("numpy", "jinja2", "psutil", "rich", "typer", "ml-dtypes", "urllib3", "httpx"),
)


def with_dependencies(names, but=()):
    found, waiting = {}, [(name, "") for name in names]
    seen = set()
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen or name in but:
            continue
        seen.add(wanted)
        package = distribution(name)
        found[package.name] = package
        for need in map(Requirement, package.requires or ()):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                waiting += [(need.name, each) for each in ("", *need.extras)]
    return list(found.values())


def make_host(folder):
    """Returns a Python that can import only HOST and what those packages require."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # The versions here may require pydantic, where the host's do not.
    for package in with_dependencies(HOST, but=["pydantic"]):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return folder / "bin" / "python"


def repack(package, folder):
    """Writes an installed package as a wheel."""
    tag = package.read_text("WHEEL").partition("Tag: ")[2].split()[0]
    name = f"{package.name.replace('-', '_')}-{package.version}-{tag}.whl"
    with zipfile.ZipFile(folder / name, "w") as wheel:
        for file in package.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))
