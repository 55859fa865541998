"""What the check runs. Each part leaves one file, so with the summary there is room for seven."""

import shutil
from importlib.util import find_spec
from typing import NamedTuple

# Plans take gigabytes, so they stay out of the results. A later run finds them up to date.
_ENGINES = "build/gpu-engines"
_TESTS = ("tests/gpu", "tests/model/test_kernels.py")


class Part(NamedTuple):
    commands: list[list[str]]  # each follows `python -m`
    lacks: str | None = None  # what the host would need in order to run it
    prints_json: bool = False  # its last command does


def parts(rehearsal: bool) -> dict[str, Part]:
    """A rehearsal needs no GPU: it collects the tests, and times toy shapes on the CPU."""
    gpu = "a GPU" if rehearsal else None
    has_server = shutil.which("tritonserver") or find_spec("pytriton")
    server = None if has_server else "Triton Inference Server"
    tensorrt = None if find_spec("tensorrt") or find_spec("tensorrt_rtx") else "TensorRT"

    if rehearsal:
        target, device, runtime = "--target=toy-target", "--device=cpu", "--runtime=onnx"
        engines = f"{_ENGINES}-rehearsal"
        workload = ["--batch-size=1", "--batch-size=2", "--max-tokens=8", "--context=16"]
    else:
        target, device, runtime = "--target=qwen3-8b", "--device=cuda", "--runtime=tensorrt"
        engines = _ENGINES
        workload = ["--batch-size=1", "--batch-size=32"]

    def tests(selection: str, lacks: str | None = None) -> Part:
        mode = "--collect-only" if rehearsal else "--verbose"
        return Part([["pytest", mode, *_TESTS, "-k", selection]], lacks)

    def bench(*flags: str) -> list[str]:
        return [
            "draftgate",
            "bench",
            device,
            *workload,
            "--batches=1",
            "--profile",
            "--json",
            *flags,
        ]

    agreements = [f"--agreement={agreement}" for agreement in (0.5, 0.7, 0.8, 0.9)]
    build = ["draftgate_build", target, device, runtime, "--max-model-len=1024", f"--out={engines}"]
    return {
        "kernels": tests("test_kernels.py and not hopper"),
        "engine": tests("test_cuda.py and not tensorrt"),
        "bench": Part([bench(target, "--transformers", *agreements)], prints_json=True),
        "bench-experimental": Part(
            [bench(target, "--experimental-kernels")], gpu, prints_json=True
        ),
        "server": tests("test_server.py", server),
        "tensorrt": tests("test_cuda.py and tensorrt", tensorrt),
        "bench-tensorrt": Part(
            [build, bench(runtime, f"--engines={engines}")], tensorrt, prints_json=True
        ),
    }
