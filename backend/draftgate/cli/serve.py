import json
import resource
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
from draftgate.cli.openai_port import (
    GATE_MODULES,
    DrainSeconds,
    Front,
    ServedNames,
    TlsCert,
    TlsKey,
)
from draftgate.cli.reload import Hangups, reload_files, reporting_failure
from draftgate.serving import client
from draftgate.serving.caller import API_KEY_VARIABLE
from draftgate.serving.control import Control
from draftgate.serving.launcher import Address, Server, listen, running_server

# What Triton says on every machine that has no GPU, and when it is not left to unload at leisure.
_USUAL_NOTICES = (
    "CUDA driver version is insufficient",
    "no CUDA-capable device",
    "CudaDriverHelper",
    "NVML",
    "DCGM unable",
    "Exit timeout expired",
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
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    direct: Annotated[
        bool, Option("--direct", help="Expose Triton's own ports, which one request can crash.")
    ] = False,
    drain_seconds: DrainSeconds = 30,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Start Triton Inference Server with a draft and a target. SIGHUP reloads the policy and keys."""

    def echo(line: str) -> None:
        if verbose or not any(notice in line for notice in _USUAL_NOTICES):
            err.print(printable(line), style="dim", soft_wrap=True)

    with ExitStack() as stack:
        hangups, front = stack.enter_context(Hangups()), None
        if openai_port:
            if deployment.unary:
                raise SetupError(
                    "--openai-port needs models that stream, so it cannot go with --unary"
                )
            listener = listen(openai_host or address.host, openai_port, "--openai-port")
            front = Front(stack.enter_context(listener), served_model_name, tls_cert, tls_key)
        elif served_model_name or tls_cert or tls_key:
            flag = "--served-model-name" if served_model_name else "a TLS certificate"
            raise SetupError(f"{flag} needs --openai-port")
        spare = address.check_free()
        inner = spare if not direct and _has_gate() else address
        require_engine()
        from draftgate.assembly.loading import prepare
        from draftgate.serving.request_log import check_writable

        check_writable(limits.request_log)
        models = prepare(models, limits, lambda line: out.print(printable(line), soft_wrap=True))
        limits = limits.anchored()
        _allow_many_connections()
        with progress() as report:
            report("Starting Triton", 0, 1)
            flags = ["--log-info=true"] if verbose else []
            server = stack.enter_context(
                running_server(models, limits, inner, report, echo, flags, deployment)
            )
        if front or inner is not address:
            from draftgate.gate.ports import Ports

            ports = stack.enter_context(Ports(inner.authority(inner.grpc_port)))
            if inner is not address:
                ports.open_tritons(inner, address)
            if front:
                front.open(ports)
        _greet(models, limits, address, front)
        _attend(server, hangups, front, drain_seconds)


def _has_gate() -> bool:
    try:
        require_extra("openai", *GATE_MODULES)
    except SetupError as error:
        err.print(
            f"warning: Triton's own ports are exposed, as with --direct. {error}", soft_wrap=True
        )
        return False
    return True


def _allow_many_connections() -> None:
    """Each request through the gate holds two, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _attend(server: Server, hangups: Hangups, front: Front | None, drain_seconds: int) -> None:
    def reload_if_asked() -> None:
        if hangups.came():
            with reporting_failure():
                err.print(reload_files(server.process.pid), soft_wrap=True)
            if front:
                front.reload()

    try:
        server.supervise(reload_if_asked)
    except KeyboardInterrupt:
        err.print(f"Stopping. Requests in flight have {drain_seconds} s; Ctrl-C again ends them.")
        Control(server.process.pid).drain(drain_seconds)


def _greet(models: ModelOptions, limits: Limits, address: Address, front: Front | None) -> None:
    request: dict[str, Any] = {"text_input": "The capital of France is", "max_tokens": 32}
    if not limits.policy:  # which might refuse it
        request |= {"temperature": 0.8, "parameters": {"verifier": "bounded"}}
    places = [
        f"HTTP {address.url}",
        f"gRPC {address.authority(address.grpc_port)}",
        f"metrics http://{address.authority(address.metrics_port)}/metrics",
    ]
    if front:
        places.append(f"OpenAI {front.url}")
    if limits.keys:
        request["api_key"] = "YOUR_KEY"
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
