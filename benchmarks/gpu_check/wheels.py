"""Downloads the wheels that a GPU host with torch and transformers lacks. This needs a network."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDER = CHECKOUT / "gpu-wheels"
WITH_DEPENDENCIES = ("msgspec", "pydantic", "tenacity")
# These come without dependencies: tritonclient's include NumPy, and the host must keep its own.
ALONE = ("tritonclient", "python-rapidjson", "protobuf", "grpcio")

_MOST_BYTES = 64 << 20
_PLATFORMS = ("manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36)))


def gather(folder: Path) -> None:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += ["--python-version=3.12", "--implementation=cp"]
    download += [f"--platform={platform}_x86_64" for platform in _PLATFORMS]
    download.append(f"--constraint={CHECKOUT / 'constraints.txt'}")
    with tempfile.TemporaryDirectory() as scratch:
        for packages in (WITH_DEPENDENCIES, ("--no-deps", *ALONE)):
            if subprocess.run([*download, f"--dest={scratch}", *packages]).returncode:
                sys.exit(f"pip could not gather the wheels, so {folder} is unchanged")
        wheels = list(Path(scratch).glob("*.whl"))
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size > _MOST_BYTES:
            sys.exit(f"the wheels take {size >> 20} MiB, and must fit {_MOST_BYTES >> 20}")
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*.whl"):  # two versions of one package would not install
            stale.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    print(f"{len(wheels)} wheels, {size / (1 << 20):.1f} MiB, in {folder}")


if __name__ == "__main__":
    gather(FOLDER)
