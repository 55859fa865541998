"""The gate: the public ports, shared by this process and by others that it starts and replaces."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection

from draftgate.base.errors import DraftgateError, SetupError
from draftgate.gate.options import GateConfig
from draftgate.gate.ports import serving_ports
from draftgate.serving.control import ControlServer, send
from draftgate.serving.messages import Reload

_TIMEOUT_SECONDS = 10

_log = logging.getLogger(__name__)


class PortProcess:
    """Another process that serves the ports, until its pipe to this process closes."""

    def __init__(self, config: GateConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(config, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def wait_until_open(self) -> None:
        try:
            problem = self.pipe.recv()
        except EOFError:
            problem = "it ended"
        if problem:
            raise SetupError(f"a port process did not start: {problem}")


class Gate:
    def __init__(self, config: GateConfig) -> None:
        self._config = config
        self.others = [PortProcess(config) for _ in range(config.options.processes - 1)]

    def reload_certificate(self) -> None:
        """If this process cannot read the files it raises SetupError, and no process changes."""
        _reload_certificate(self._config)
        for each in self.others:  # the replacement of a dead process reads the files itself
            send(f"port-{each.process.pid}", Reload(), _TIMEOUT_SECONDS)

    def replace_dead(self) -> None:
        for index, each in enumerate(self.others):
            if (status := each.process.exitcode) is not None:
                _log.warning("a port process ended with status %s; starting another", status)
                self.others[index] = PortProcess(self._config)
                try:
                    self.others[index].wait_until_open()
                except SetupError as error:  # the next call tries again
                    _log.warning("%s", error)

    def begin_closing(self) -> None:
        for each in self.others:
            each.pipe.close()

    def close(self) -> None:
        self.begin_closing()
        try:
            for each in self.others:
                each.process.join(self._config.drain_seconds + _TIMEOUT_SECONDS)
        finally:  # a second Ctrl-C ends the wait
            for each in self.others:
                each.process.kill()


@contextmanager
def running_gate(config: GateConfig) -> Iterator[Gate]:
    """Yield once every process answers. On leaving, all of them drain at the same time."""
    with closing(Gate(config)) as gate, serving_ports(config):
        try:
            for each in gate.others:
                each.wait_until_open()
            yield gate
        finally:
            gate.begin_closing()


def _reload_certificate(config: GateConfig) -> None:
    if config.certificate:
        config.certificate.reload()


def _serve(config: GateConfig, pipe: Connection) -> None:
    # A terminal or a service manager signals every process, but only the first process may react.
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control = ControlServer({Reload: lambda _: _reload_certificate(config)}, f"port-{os.getpid()}")
    with closing(control), suppress(EOFError, OSError):
        try:
            with serving_ports(config):
                pipe.send(None)
                pipe.recv()  # nothing is ever sent, so this waits for the pipe to close
        except DraftgateError as error:
            pipe.send(str(error))
