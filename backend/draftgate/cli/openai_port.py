import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from draftgate.base.commands import err, out, printable, with_option_groups
from draftgate.base.errors import SetupError, require_extra
from draftgate.cli.reload import Hangups, reporting_failure
from draftgate.gate.options import PortOptions, allow_many_descriptors, anonymous_error
from draftgate.gate.tls import Certificate
from draftgate.serving.caller import API_KEY_VARIABLE, environment_key
from draftgate.serving.launcher import Address, listen

if TYPE_CHECKING:
    from draftgate.gate.ports import Ports
    from draftgate.gate.processes import Gate

GATE_MODULES = ("aiohttp", "httptools", "starlette", "tritonclient", "uvicorn", "uvloop")

ServedNames = Annotated[
    list[str] | None,
    Option(help="What OpenAI's clients call the target; repeatable. Default: its own name."),
]
TlsCert = Annotated[
    Path | None, Option(help="A PEM certificate chain: the OpenAI port then speaks HTTPS.")
]
TlsKey = Annotated[Path | None, Option(help="Its private key, if that is in another file.")]
DrainSeconds = Annotated[int, Option(min=0, help="On SIGTERM, the time for requests to finish.")]


@with_option_groups
def openai(
    options: PortOptions,
    url: Annotated[str, Option(help="Triton's gRPC port, as HOST:PORT.")] = "localhost:8001",
    port: Annotated[
        int, Option(min=1, max=65535, help=f"Its key, if any: ${API_KEY_VARIABLE}.")
    ] = 9000,
    host: Annotated[str, Option(help="The interface to listen on.")] = "127.0.0.1",
    served_model_name: ServedNames = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    drain_seconds: DrainSeconds = 30,
) -> None:
    """Serve OpenAI's API in front of your own Triton, which has loaded our model repository."""
    with ExitStack() as stack:
        hangups = stack.enter_context(Hangups())
        front = Front(
            stack.enter_context(listen(host, port, "--port")), served_model_name, tls_cert, tls_key
        )
        from draftgate.gate.processes import Plan, running_gate
        from draftgate.gate.upstream import Backend

        allow_many_descriptors()
        triton = url.rpartition("://")[2].rstrip("/")
        gate = stack.enter_context(
            running_gate(Plan(Backend(triton), options, [front], drain_seconds))
        )
        with suppress(KeyboardInterrupt):
            out.print(printable(f"Ready: OpenAI {front.url}, for {triton}."), soft_wrap=True)
            while True:
                if hangups.came() and tls_cert:
                    reload_certificate(gate)
                gate.replace_dead()
                time.sleep(0.2)


def reload_certificate(gate: "Gate") -> None:
    with reporting_failure():
        gate.reload()
        err.print("Reloaded the TLS certificate.")


class Front:
    """The OpenAI port. It is made before the models load, so that a wrong flag is refused at once."""

    def __init__(
        self, listener: socket.socket, names: list[str] | None, chain: Path | None, key: Path | None
    ) -> None:
        require_extra("openai", *GATE_MODULES)
        if key and not chain:
            raise SetupError("--tls-key needs --tls-cert")
        self._listener, self._names = listener, list(dict.fromkeys(names or []))
        self._certificate = Certificate(chain, key) if chain else None
        self._host, port = listener.getsockname()[:2]
        authority = Address.parse({"host": self._host}).authority(port)
        self.url = f"http{'s' * bool(chain)}://{authority}/v1"

    def open(self, ports: "Ports") -> None:
        from draftgate.gate.ports import HttpPort
        from draftgate.openai.app import Site, make_app

        if not ports.limits["streams"]:
            raise SetupError(
                "the OpenAI port needs models that stream, and these were set up with --unary"
            )
        key, needs_key = environment_key(), ports.options.needs_key(self._host)
        if needs_key and not (key or ports.limits["keyed"]):
            raise anonymous_error("--host", self._host)
        site = Site(ports.limits["max_prompt_bytes"], self._names, needs_key, key)
        app = make_app(ports.upstream, site)
        ports.open(lambda: HttpPort(app, self._listener, ports.options, self._certificate))

    def reload(self) -> None:
        if self._certificate:
            self._certificate.reload()
