"""The gate: the same ports, answered by this process and by others like it, each on its own core."""

import gc
import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Protocol

from draftgate.base.errors import DraftgateError, SetupError
from draftgate.gate.options import PortOptions
from draftgate.gate.ports import Ports
from draftgate.gate.upstream import Backend

_PATIENCE_SECONDS = 10
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

_log = logging.getLogger(__name__)


class Service(Protocol):
    """Some ports. It is copied to each process, with its listening sockets."""

    def open(self, ports: Ports) -> None: ...

    def reload(self) -> None:
        """Read its files again. Raises SetupError."""


@dataclass(frozen=True)
class Plan:
    backend: Backend
    options: PortOptions
    services: Sequence[Service]
    drain_seconds: float = 0

    @contextmanager
    def serving(self) -> Iterator[None]:
        """In this process."""
        with Ports(self.backend, self.options, self.drain_seconds) as ports:
            for service in self.services:
                service.open(ports)
            with _rare_collections():
                yield


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A collection stalls every stream, and a reply's log-probabilities set off thousands."""
    usual = gc.get_threshold()
    gc.freeze()  # or each full one would walk every imported module
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()


class PortProcess:
    """Another process that serves the plan, until its pipe to this one closes."""

    def __init__(self, plan: Plan) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(plan, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def wait_until_open(self) -> None:
        try:
            problem = self.pipe.recv()
        except EOFError:
            problem = "it ended"
        if problem:
            raise SetupError(f"a port process did not start: {problem}")

    def reload(self) -> None:
        with suppress(EOFError, OSError):  # it has died, and its replacement will read the files
            self.pipe.send("reload")
            if self.pipe.poll(_PATIENCE_SECONDS):
                self.pipe.recv()


class Gate:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._others = [PortProcess(plan) for _ in range(plan.options.processes - 1)]

    def wait_until_open(self) -> None:
        for each in self._others:
            each.wait_until_open()

    def reload(self) -> None:
        """Raises SetupError, and then no process has changed."""
        for service in self._plan.services:
            service.reload()
        for each in self._others:
            each.reload()

    def replace_dead(self) -> None:
        for at, each in enumerate(self._others):
            if (status := each.process.exitcode) is not None:
                _log.warning("a port process ended with status %s; starting another", status)
                self._others[at] = PortProcess(self._plan)
                try:
                    self._others[at].wait_until_open()
                except SetupError as error:  # the next call tries again
                    _log.warning("%s", error)

    def begin_closing(self) -> None:
        for each in self._others:
            each.pipe.close()

    def wait_until_closed(self) -> None:
        try:
            for each in self._others:
                each.process.join(self._plan.drain_seconds + _PATIENCE_SECONDS)
        finally:  # a second Ctrl-C lands here
            for each in self._others:
                each.process.kill()


@contextmanager
def running_gate(plan: Plan) -> Iterator[Gate]:
    """Yields once every process answers. They all drain at the same time."""
    gate = Gate(plan)
    try:
        with plan.serving():
            try:
                gate.wait_until_open()
                yield gate
            finally:
                gate.begin_closing()
    finally:
        gate.begin_closing()
        gate.wait_until_closed()


def _serve(plan: Plan, pipe: Connection) -> None:
    # A terminal or a service manager signals every process, but only the first one decides.
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with plan.serving(), suppress(EOFError, OSError):
            pipe.send(None)
            while pipe.recv():
                for service in plan.services:
                    with suppress(SetupError):  # the files have changed again, and the old stay
                        service.reload()
                pipe.send(None)
    except DraftgateError as error:
        with suppress(OSError):
            pipe.send(str(error))
