import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import environment, wheels
from benchmarks.gpu_check.parts import parts
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.running import run_part

_SEES_CUDA = "import sys, torch; sys.exit(not torch.cuda.is_available())"


def _arguments() -> argparse.Namespace:
    names = list(parts(rehearsal=False))
    parser = argparse.ArgumentParser(
        "gpu-check", description="The GPU tests and benchmarks. It needs no network."
    )
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(names)}. Default: all.")
    out = os.environ.get("OUT") or wheels.CHECKOUT / "build" / "gpu-check"
    parser.add_argument("--out", type=Path, default=out, help="The folder for the results.")
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, help="The carried wheels.")
    parser.add_argument("--rehearse", action="store_true", help="Go as far as a CPU can.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"no part is called {unknown[0]}. The parts are {', '.join(names)}")
    arguments.parts = arguments.parts or names
    return arguments


def main() -> int:
    arguments = _arguments()
    if not arguments.rehearse and subprocess.run([sys.executable, "-c", _SEES_CUDA]).returncode:
        sys.exit(
            f"gpu-check needs a CUDA device and a CUDA build of torch in {sys.executable}. "
            "Without them, `make gpu-rehearsal` goes as far as a CPU can."
        )
    known, outcomes = parts(arguments.rehearse), {}
    with tempfile.TemporaryDirectory(prefix="draftgate-gpu-check-") as scratch:
        python = environment.create(Path(scratch), arguments.wheels)
        for name in arguments.parts:
            print(f"== {name}", flush=True)
            results = Results(arguments.out, name)
            outcomes[name] = run_part(known[name], python, results)
            results.conclude(outcomes[name] + (" (rehearsal)" if arguments.rehearse else ""))
    print(f"\nResults are in {arguments.out}")
    for name, outcome in outcomes.items():
        print(f"  {name}: {outcome}")
    return any(outcome.startswith("failed") for outcome in outcomes.values())


sys.exit(main())
