"""The client of `trtllm_worker`: starts that process, sends it forward passes, and stops it."""

import contextlib
import json
import mmap
import os
import signal
import socket
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from draftgate.base.errors import GenerationError, SetupError
from draftgate.runners.compiled.built import BuiltEngine
from draftgate.runners.compiled.trtllm_library import Installation, environment, tail

_WORKER = Path(__file__).with_name("trtllm_worker.py")
_SHUTDOWN_SECONDS = 15


class ExecutorRow(NamedTuple):
    tokens: list[int]  # the whole sequence
    wanted: int  # the number of final positions to return logits for
    salt: int  # cache blocks are shared only between rows with the same salt


class ExecutorProcess:
    """The child process. It stops on `close`, on garbage collection, or when this process ends."""

    def __init__(
        self, installation: Installation, built: BuiltEngine, devices: list[int], cache_tokens: int
    ) -> None:
        ranges, head_rows = built.manifest.ranges, built.checkpoint.architecture.vocab_size
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        self._channel, theirs = socket.socketpair()
        # A verify pass's logits can be a hundred megabytes, which is too much for the socket.
        with theirs, open(os.memfd_create("draftgate-logits"), "r+b") as memory:
            memory.truncate(ranges.max_batch_size * ranges.verify_tokens * head_rows * 4)
            shared = torch.frombuffer(mmap.mmap(memory.fileno(), 0), dtype=torch.float32)
            descriptors = theirs.fileno(), memory.fileno()
            self.process = subprocess.Popen(
                [*installation.script(_WORKER), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=descriptors,
                env=environment(),
                start_new_session=True,  # Ctrl-C must not end it while the server drains
            )
        self._logits = shared.view(-1, head_rows)
        self._answers = self._channel.makefile("rb")
        self._failure: str | None = None
        self.close = weakref.finalize(
            self, _stop, self.process, self._channel, self._answers, self._log
        )
        settings = {
            "folder": str(built.folder),
            "devices": devices,
            "cache_tokens": cache_tokens,
            "head_rows": head_rows,
        }
        if problem := self._ask(settings):
            raise SetupError(
                f"TensorRT-LLM could not load {built.folder}. If it lacked memory, lower "
                f"--kv-cache-tokens from {cache_tokens}. Its account: {problem}"
            )

    def run(self, rows: list[ExecutorRow]) -> Tensor:
        """Returns [all wanted positions, head rows], on the CPU, valid until the next call."""
        if problem := self._ask(rows):
            raise GenerationError(f"TensorRT-LLM failed: {problem}")
        return self._logits[: sum(row.wanted for row in rows)]

    def _ask(self, message: object) -> str | None:
        """Sends a message and waits for the reply. Returns an error's text, or None on success."""
        if not self.close.alive:
            return self._failure or "its process was stopped"
        try:
            self._channel.sendall(json.dumps(message).encode() + b"\n")
            answer = self._answers.readline()
        except OSError:
            answer = b""
        except BaseException:  # the late reply would be mistaken for the next pass's
            _kill(self.process)
            self.close()
            raise
        if answer:
            return json.loads(answer)
        status = _wait(self.process)
        self._failure = f"its process ended with status {status}:\n{tail(self._log)}"
        self.close()
        return self._failure


def _stop(process: subprocess.Popen[bytes], channel: socket.socket, *files: IO[bytes]) -> None:
    channel.close()
    for each in files:
        each.close()
    _wait(process)


def _wait(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_SHUTDOWN_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)
        return process.wait()


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
