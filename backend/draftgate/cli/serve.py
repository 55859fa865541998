import json
import socket
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option

from draftgate.base.commands import err, out, printable, progress, with_option_groups
from draftgate.base.errors import SetupError, require_engine, require_extra
from draftgate.base.options import (
    Deployment,
    Limits,
    ModelOptions,
    describe_pair,
    quantization_notice,
)
from draftgate.cli.openai_port import API_KEY_VARIABLE, ServedNames, front_url, start_front
from draftgate.serving import client
from draftgate.serving.launcher import Address, listen, running_server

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
    deployment: Deployment,
    openai_port: Annotated[
        int | None,
        Option(
            min=1, max=65535, help=f"Serve OpenAI's API too. Its key, if any: ${API_KEY_VARIABLE}."
        ),
    ] = None,
    openai_host: Annotated[
        str | None, Option(help="That port's interface. Default: --host.")
    ] = None,
    served_model_name: ServedNames = None,
    drain_seconds: Annotated[
        int, Option(min=0, help="On SIGTERM, the time for requests to finish.")
    ] = 30,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Start Triton Inference Server with a draft and a target."""

    def echo(line: str) -> None:
        if verbose or not any(notice in line for notice in _NO_GPU_NOTICES):
            err.print(printable(line), style="dim", soft_wrap=True)

    with ExitStack() as stack:
        listener = None
        if openai_port:
            if deployment.unary:
                raise SetupError(
                    "--openai-port needs models that stream, so it cannot go with --unary"
                )
            require_extra("openai", "starlette", "uvicorn", "tritonclient")
            listener = stack.enter_context(
                listen(openai_host or address.host, openai_port, "--openai-port")
            )
        elif served_model_name:
            raise SetupError("--served-model-name needs --openai-port")
        address.check_free()
        require_engine()
        from draftgate.assembly.loading import prepare

        models = prepare(models, limits, lambda line: out.print(printable(line), soft_wrap=True))
        limits = limits.anchored()
        with progress() as report:
            report("Starting Triton", 0, 1)
            flags = ["--log-info=true"] if verbose else []
            server = stack.enter_context(
                running_server(
                    models, limits, address, report, echo, flags, deployment, drain_seconds
                )
            )
        grpc = address.authority(address.grpc_port)
        front = listener and start_front(stack, listener, grpc, served_model_name, drain_seconds)
        _greet(models, limits, address, listener)
        try:
            server.supervise()
        except KeyboardInterrupt:
            err.print(
                f"Stopping. Requests in flight have {drain_seconds} s; Ctrl-C again ends them."
            )
            if front:  # now, so that the two drain together
                front.should_exit = True
            server.stop()


def _greet(
    models: ModelOptions, limits: Limits, address: Address, listener: socket.socket | None
) -> None:
    request: dict[str, Any] = {"text_input": "The capital of France is", "max_tokens": 32}
    if not limits.policy:  # which might refuse it
        request["parameters"] = {"verifier": "lossy", "epsilon": 0.5}
    places = [
        f"HTTP {address.url}",
        f"gRPC {address.authority(address.grpc_port)}",
        f"metrics http://{address.authority(address.metrics_port)}/metrics",
    ]
    if listener:
        places.append(f"OpenAI {front_url(listener)}")
    if notice := quantization_notice(**models.quantization):
        out.print(notice, soft_wrap=True)
    out.print(
        printable(f"Ready: {describe_pair(models.draft, models.target)}.\n{', '.join(places)}\n\n")
        + f"  curl {address.url}/v2/models/ensemble/generate -d '{json.dumps(request)}'\n",
        soft_wrap=True,
    )


def health(url: Annotated[str, Option(help="Triton's HTTP port.")] = "localhost:8000") -> None:
    """Exit with 0 if every engine is working, and otherwise say why not."""
    client.check_health(url)
    out.print("ok")
