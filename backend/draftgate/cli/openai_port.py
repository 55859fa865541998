import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from typer import Option

from draftgate.base.commands import out, printable
from draftgate.base.errors import require_extra
from draftgate.serving.launcher import Address, listen

API_KEY_VARIABLE = "DRAFTGATE_API_KEY"

ServedNames = Annotated[
    list[str] | None,
    Option(help="What OpenAI's clients call the target; repeatable. Default: its own name."),
]


def openai(
    url: Annotated[str, Option(help="Triton's gRPC port, as HOST:PORT.")] = "localhost:8001",
    port: Annotated[
        int, Option(min=1, max=65535, help=f"Its key, if any: ${API_KEY_VARIABLE}.")
    ] = 9000,
    host: Annotated[str, Option(help="The interface to listen on.")] = "127.0.0.1",
    served_model_name: ServedNames = None,
    drain_seconds: Annotated[
        int, Option(min=0, help="On SIGTERM, the time for requests to finish.")
    ] = 30,
) -> None:
    """Serve OpenAI's API in front of your own Triton, which has loaded our model repository."""
    require_extra("openai", "starlette", "uvicorn", "tritonclient")
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "--port"))
        triton = url.rpartition("://")[2].rstrip("/")
        start_front(stack, listener, triton, served_model_name, drain_seconds)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            out.print(
                printable(f"Ready: OpenAI {front_url(listener)}, for {triton}."), soft_wrap=True
            )
            threading.Event().wait()


def start_front(
    stack: ExitStack,
    listener: socket.socket,
    triton: str,
    names: list[str] | None,
    drain_seconds: int,
) -> Any:
    from draftgate.openai.server import running_front, site_before

    site = site_before(triton, names or [], os.environ.get(API_KEY_VARIABLE))
    return stack.enter_context(running_front(site, listener, drain_seconds))


def front_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{Address.parse({'host': host}).authority(port)}/v1"
