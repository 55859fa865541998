"""Starts a real Triton on a fresh model repository, and leaves nothing behind."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

from pydantic import Field

from draftgate import progress
from draftgate.errors import SetupError
from draftgate.options import Deployment, Limits, ModelOptions
from draftgate.schema import Schema
from draftgate.serving.binary import triton_command
from draftgate.serving.client import is_ready
from draftgate.serving.repository import write_repository

if TYPE_CHECKING:
    import psutil

_EXIT_SECONDS = 10  # after the drain
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 36, 37
_STUB = "triton_python_backend_stub"  # the program that runs one instance of a Python model
_STUB_DIED = "one of Triton's Python processes died, perhaps for lack of memory"
_TOLD_TO_STOP = "Triton was told to stop"
_LOG_OF_ORPHAN = re.compile(r"(\d+) pb_stub\.cc:\d+\] +Non-graceful termination")
_LOG_OF_STOP_SIGNAL = re.compile(r"Signal \((2|15)\) received")
_LOG_OF_DEAD_STUB = re.compile(r"Stub process '.*' is not healthy")


class Address(Schema):
    host: str = Field("127.0.0.1", description="The interface. Triton has no authentication.")
    http_port: int = Field(8000, ge=1, le=65535)
    grpc_port: int = Field(8001, ge=1, le=65535)
    metrics_port: int = Field(8002, ge=1, le=65535)

    @classmethod
    def on_free_ports(cls) -> Self:
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            http, grpc, metrics = (each.getsockname()[1] for each in held)
        return cls.parse({"http_port": http, "grpc_port": grpc, "metrics_port": metrics})

    def authority(self, port: int) -> str:
        """How this machine reaches one of the ports."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def url(self) -> str:
        return f"http://{self.authority(self.http_port)}"

    def check_free(self) -> None:
        """Triton would find out only after loading the models."""
        with contextlib.ExitStack() as stack:
            for name in ("http", "grpc", "metrics"):
                stack.enter_context(
                    listen(self.host, getattr(self, f"{name}_port"), f"--{name}-port")
                )


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host} port {port} ({flag}): {error.strerror}"
        ) from None


class Server:
    """A running `tritonserver`, and the reader of its log."""

    def __init__(
        self,
        process: "subprocess.Popen[str]",
        report: progress.Report,
        echo: Callable[[str], None],
        drain_seconds: int,
        stub_count: int,
    ) -> None:
        self.process, self._drain_seconds, self._stub_count = process, drain_seconds, stub_count
        self._told_to_stop = self._logged_dead_stub = False
        self._gave_up_as_orphans: set[int] = set()
        self._tail: deque[str] = deque(maxlen=30)
        self._failure: str | None = None
        self._reader = threading.Thread(target=self._read, args=(report, echo), daemon=True)
        self._reader.start()

    def wait_until_ready(self, url: str) -> None:
        while not is_ready(url):
            if self._failure or self.process.poll() is not None:
                raise self._exit_error(stubs_started=0)
            time.sleep(0.2)

    def supervise(self) -> NoReturn:
        """Waits, and raises when Triton or one of its Python processes ends.

        After the latter, Triton either crashes or leaves that model's clients waiting for ever.
        """
        stubs = [each for each in _family(self.process.pid) if _is_live_stub(each)]
        while True:
            # Counted first: if Triton is alive afterwards, no stub has left for being an orphan.
            lost = sum(map(_is_live_stub, stubs)) < self._stub_count
            if self.process.poll() is not None or self._told_to_stop:
                raise self._exit_error(self._stub_count)
            if lost:
                self.process.kill()
                self.stop()
                raise SetupError(_TOLD_TO_STOP if self._told_to_stop else _STUB_DIED)
            time.sleep(0.5)

    def _exit_error(self, stubs_started: int) -> SetupError:
        """Says whether a stub or Triton went first, judging by how each stub ended.

        The order in which the deaths are seen says nothing: a killed stub can crash Triton before
        it has itself finished dying, and a sound one aborts once it finds that it is an orphan.
        """
        killed = {} if self.process.poll() is None else _examine_orphans(self.process.pid)
        self.stop()  # which also reads the log to its end
        if self._failure:
            return SetupError(self._failure)
        ending = f"Triton exited with status {self.process.returncode}"
        reaped = len(killed) < stubs_started
        if self._told_to_stop:
            ending = f"{_TOLD_TO_STOP}, and exited with status {self.process.returncode}"
        elif (
            self._logged_dead_stub
            or reaped
            or any(killed[pid] for pid in killed.keys() - self._gave_up_as_orphans)
        ):
            ending = f"{_STUB_DIED}. {ending}"
        log = "\n".join(self._tail)
        return SetupError(f"{ending}. Its log ends:\n{log}" if log else ending)

    def stop(self) -> None:
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(self._drain_seconds + _EXIT_SECONDS)
        finally:  # a second Ctrl-C lands here, and ends the wait
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # the Python stubs too
            self.process.wait()
            while _next_change(os.P_PGID, self.process.pid, os.WEXITED):
                pass  # the stubs that we adopted would otherwise stay as zombies
            self._reader.join(_EXIT_SECONDS)

    def _read(self, report: progress.Report, echo: Callable[[str], None]) -> None:
        for line in self.process.stdout or ():
            self._failure = progress.failure_from_log(line) or self._failure
            self._told_to_stop |= bool(_LOG_OF_STOP_SIGNAL.search(line))
            self._logged_dead_stub |= bool(_LOG_OF_DEAD_STUB.search(line))
            self._gave_up_as_orphans.update(map(int, _LOG_OF_ORPHAN.findall(line)))
            if not (self._failure or progress.from_log(line, report)):
                self._tail.append(line.rstrip())
                echo(line.rstrip())


def _family(group: int) -> "list[psutil.Process]":
    """Triton's process group, with its zombies and orphans."""
    import psutil

    members = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(each.pid) == group:
                members.append(each)
    return members


def _is_live_stub(process: "psutil.Process") -> bool:
    import psutil

    try:
        return any(Path(word).name == _STUB for word in process.cmdline())  # a zombie has none
    except psutil.NoSuchProcess:
        return False


def _examine_orphans(group: int) -> dict[int, bool]:
    """Each process that Triton left behind, and whether a signal has ended it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGSTOP)  # a sound one stops, and a dying one still dies
    killed = {}
    for orphan in _family(group):
        change = _next_change(os.P_PID, orphan.pid, os.WEXITED | os.WSTOPPED)
        killed[orphan.pid] = change is not None and change.si_code in (os.CLD_KILLED, os.CLD_DUMPED)
    return killed


def _next_change(kind: int, which: int, changes: int) -> "os.waitid_result | None":
    """`os.waitid`, or None if there is no such child, or if it is stuck, as in a GPU's driver."""
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if change := os.waitid(kind, which, changes | os.WNOHANG):
                return change
            time.sleep(0.01)
    return None


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """When Triton dies its stubs become our children, so that we can learn how they ended."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before))
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, before.value)


@contextlib.contextmanager
def running_server(
    options: ModelOptions,
    limits: Limits,
    address: Address,
    report: progress.Report = progress.silent,
    echo: Callable[[str], None] = lambda line: None,
    flags: Sequence[str] = (),
    deployment: Deployment | None = None,
    drain_seconds: int = 2,
) -> Iterator[Server]:
    """Yields once the models answer. `echo` is given each line of Triton's log."""
    address.check_free()
    deployment = deployment or Deployment()
    with tempfile.TemporaryDirectory(prefix="draftgate-") as scratch, _adopting_orphans():
        repository = Path(scratch, "models")
        write_repository(repository, options, limits, deployment)
        command, environment = triton_command(Path(scratch))
        region = f"draftgate_{os.getpid()}_{address.http_port}_"
        command += [f"--model-repository={repository}", *_flags(address, region), *flags]
        command.append(f"--exit-timeout-secs={drain_seconds}")
        process = subprocess.Popen(
            command,
            env=environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=_dying_with_parent(),
        )
        stub_count = 1 + deployment.instances  # preprocess, and each speculator
        server = Server(process, report, echo, drain_seconds, stub_count)
        try:
            server.wait_until_ready(address.url)
            yield server
        finally:
            server.stop()
            for leftover in Path("/dev/shm").glob(f"{region}*"):  # only a killed stub leaves any
                leftover.unlink(missing_ok=True)


def _flags(address: Address, region: str) -> list[str]:
    bracketed = f"[{address.host}]" if ":" in address.host else address.host
    return [
        f"--http-address={address.host}",
        f"--grpc-address={bracketed}",
        f"--metrics-address={address.host}",
        f"--http-port={address.http_port}",
        f"--grpc-port={address.grpc_port}",
        f"--metrics-port={address.metrics_port}",
        # The model-control API could overwrite a model's config, and with it the operator's floor.
        "--model-control-mode=none",
        "--disable-auto-complete-config",
        f"--backend-config=python,shm-region-prefix-name={region}",
        "--pinned-memory-pool-byte-size=0",  # no tensor of ours is on a GPU
        "--log-info=false",
    ]


def _dying_with_parent() -> Callable[[], object]:
    """So that even SIGKILL on the launcher stops the server."""
    prctl = ctypes.CDLL(None).prctl  # looked up here: after a fork, loading a library can deadlock
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
