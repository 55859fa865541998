import json
from contextlib import ExitStack
from typing import Annotated

from typer import Option

from draftgate.cli.common import err, out, printable, progress, require_engine, with_option_groups
from draftgate.options import Limits, ModelOptions
from draftgate.serving.launcher import Address, running_server

# What Triton says on every machine that has no GPU.
_NO_GPU_NOTICES = (
    "CUDA driver version is insufficient",
    "no CUDA-capable device",
    "CudaDriverHelper",
    "NVML",
    "DCGM unable",
)


@with_option_groups
def serve(
    models: ModelOptions,
    address: Address,
    limits: Limits,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Start Triton Inference Server with a draft and a target."""
    address.check_free()
    require_engine()
    from draftgate.loading import prepare

    def echo(line: str) -> None:
        if verbose or not any(notice in line for notice in _NO_GPU_NOTICES):
            err.print(printable(line), style="dim", soft_wrap=True)

    models = prepare(models)
    flags = ["--log-info=true"] if verbose else []
    with ExitStack() as stack:
        with progress() as report:
            report("Starting Triton", 0, 1)
            server = stack.enter_context(
                running_server(models, limits, address, report, echo, flags)
            )
        _greet(models, limits, address)
        try:
            server.process.wait()
        except KeyboardInterrupt:
            err.print("Stopping.")
            return
        raise server.exit_error()


def _greet(models: ModelOptions, limits: Limits, address: Address) -> None:
    request = {
        "text_input": "The capital of France is",
        "max_tokens": 32,
        "parameters": {
            "verifier": "lossy",
            "epsilon": 0.5,
            "strict_tokens": max(4, limits.min_strict_tokens),
        },
    }
    out.print(
        printable(f"Ready: {models.draft} drafts for {models.target}.\n")
        + f"HTTP {address.url}, gRPC {address.authority(address.grpc_port)}, "
        f"metrics http://{address.authority(address.metrics_port)}/metrics\n\n"
        f"  curl {address.url}/v2/models/ensemble/generate -d '{json.dumps(request)}'\n",
        soft_wrap=True,
    )
