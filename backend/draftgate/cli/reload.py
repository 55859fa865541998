import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Self

from typer import Argument

from draftgate.base.commands import err, out, printable
from draftgate.base.errors import SetupError, require_extra
from draftgate.serving.control import Control


def reload(
    pid: Annotated[
        int, Argument(min=1, help="That of `draftgate serve`, or of your own tritonserver.")
    ],
) -> None:
    """Have a running server read its policy and keys again. If either is wrong, both stay as they are."""
    require_extra("engine", "psutil")
    try:
        outcome = reload_files(pid)
    except SetupError as error:
        Control(pid).say(printable(f"error: {error}"))
        raise
    Control(pid).say(outcome)
    out.print(outcome, soft_wrap=True)


def reload_files(pid: int) -> str:
    """Returns what to tell the operator."""
    policy = Control(pid).reload()
    return printable(
        f"Reloaded. The policy is {policy}." if policy else "Reloaded, with no policy."
    )


@contextmanager
def reporting_failure() -> Iterator[None]:
    """For a server, which goes on."""
    try:
        yield
    except SetupError as error:
        err.print(f"error: {printable(str(error))}", style="red", soft_wrap=True)


class Hangups:
    """Inside the `with`, SIGHUP ends nothing, and waits to be asked about."""

    def __enter__(self) -> Self:
        self._came = False
        self._usual = signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_came", True))
        return self

    def __exit__(self, *exception: object) -> None:
        signal.signal(signal.SIGHUP, self._usual)

    def came(self) -> bool:
        if not self._came:
            return False
        self._came = False
        return True
