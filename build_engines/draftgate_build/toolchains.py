"""The ONNX and TensorRT toolchains, which both start from our own ONNX graph."""

from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import torch

from draftgate.base.errors import SetupError, require_extra
from draftgate.base.progress import Report
from draftgate.runners.compiled.built import describe_gpu
from draftgate.runners.compiled.interface import cache_cells
from draftgate.runners.compiled.manifest import GRAPH_FILE, PLAN_FILE, LibraryVersion
from draftgate.runners.compiled.tensorrt_library import TensorRT
from draftgate_build.job import BuildJob
from draftgate_build.plan import compile_plan


class OnnxToolchain:
    def platform(self, job: BuildJob) -> tuple[LibraryVersion, str | None]:
        if job.dtype == "bfloat16":
            raise SetupError("ONNX Runtime has no bfloat16; use --dtype float32 or float16")
        require_extra("onnx", "onnx")
        import onnx

        return LibraryVersion(name="onnx", version=onnx.__version__), None

    def describe(self, job: BuildJob, folder: Path) -> list[str]:
        return [f"# write {folder / GRAPH_FILE} for {job.checkpoint.name} in {job.dtype}"]

    def build(self, job: BuildJob, folder: Path, report: Report) -> None:
        from draftgate_build.graph import build_graph

        cells = cache_cells(job.ranges)
        graph = build_graph(job.checkpoint.architecture, job.dtype, cells, job.hidden_layer)
        (folder / GRAPH_FILE).write_bytes(graph.SerializeToString())


class TensorRTToolchain(OnnxToolchain):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def platform(self, job: BuildJob) -> tuple[LibraryVersion, str | None]:
        if job.dtype == "float32":
            raise SetupError("TensorRT's attention has no float32; use --dtype bfloat16 or float16")
        tensorrt = TensorRT.find()
        require_extra(tensorrt.library.name, "onnx")
        if self._device.type == "cuda":
            tensorrt.check_gpu(torch.cuda.get_device_capability(self._device), job.dtype)
        elif not tensorrt.is_rtx:
            raise SetupError(
                f"{tensorrt.library} builds on the GPU that will serve, and torch sees none. "
                "Build there, or use tensorrt-rtx in its place, which compiles on a CPU."
            )
        # TensorRT-RTX leaves the last stage of compiling to the machine that loads the plan.
        return tensorrt.library, None if tensorrt.is_rtx else describe_gpu(self._device)

    def describe(self, job: BuildJob, folder: Path) -> list[str]:
        return [*super().describe(job, folder), f"# compile {folder / PLAN_FILE} for {job.ranges}"]

    def build(self, job: BuildJob, folder: Path, report: Report) -> None:
        stage = f"Compiling {job.checkpoint.name}"
        report(stage, 0, 2)
        super().build(job, folder, report)
        report(stage, 1, 2)
        graph = (folder / GRAPH_FILE).read_bytes()
        plan: Future[bytes] = Future()

        def compile_now() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                plan.set_result(compile_plan(TensorRT.find(), graph, job.ranges))
            except Exception as error:
                plan.set_exception(error)

        # Compile on another thread, because on this one the compiler would block Ctrl-C.
        Thread(target=compile_now, daemon=True).start()
        (folder / PLAN_FILE).write_bytes(plan.result())
        report(stage, 2, 2)
