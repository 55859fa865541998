"""Steps an engine on a thread of its own, and reports when that thread has stalled or died."""

import ctypes
import math
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from draftgate.admission.request import AdmissionConfig, Request
from draftgate.engine.core import Engine
from draftgate.engine.generation import Generation, Listener

_SOFT_PAUSE = 1  # omp_pause_soft
_FAILURES_IN_A_ROW = 3  # one failure may be a request's fault, but this many are the device's


class EngineThread:
    def __init__(self, engine: Engine, stall_seconds: float = math.inf) -> None:
        self.engine = engine
        self._stall_seconds = stall_seconds
        self._wake = threading.Event()
        self._closing = False
        self._step_began: float | None = None
        _dismiss_helper_threads()
        self._thread = threading.Thread(target=self._run, name="draftgate-engine", daemon=True)
        self._thread.start()

    @property
    def outage(self) -> str | None:
        """The reason why no request would be answered now, or None."""
        if not self._thread.is_alive():
            return "the engine's thread has stopped"
        began = self._step_began
        if began is not None and time.monotonic() - began > self._stall_seconds:
            return f"the engine has been in one step for over {self._stall_seconds:g} s"
        return None

    @property
    def problem(self) -> str | None:
        """The reason why a health probe should fail, or None."""
        failures = self.engine.failures_in_a_row
        return self.outage or (
            f"the engine's last {failures} steps failed" if failures >= _FAILURES_IN_A_ROW else None
        )

    def submit(
        self,
        prompt: list[int],
        settings: Mapping[str, Any],
        listener: Listener,
        until_rejection: bool = False,
        admission: AdmissionConfig | None = None,
    ) -> Generation:
        generation = self.engine.submit(prompt, settings, listener, until_rejection, admission)
        self._wake.set()
        return generation

    def enqueue(
        self, request: Request, listener: Listener, until_rejection: bool = False
    ) -> Generation:
        generation = self.engine.enqueue(request, listener, until_rejection)
        self._wake.set()
        return generation

    def close(self, seconds: float | None = None) -> None:
        """Cancel every request, and wait up to `seconds` for each listener's final update."""
        self.engine.cancel_all()
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        device = self.engine.pair.target.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # the current device belongs to the thread
        while self.engine.busy or not self._closing:
            if self.engine.busy:
                self._step_began = time.monotonic()
                self.engine.step()
                self._step_began = None
            else:
                self._wake.wait()
                self._wake.clear()


def _dismiss_helper_threads() -> None:
    """End the OpenMP threads with which the calling thread loaded the models.

    The engine's thread gets threads of its own. With more threads than cores, GNU OpenMP puts them all
    to sleep between two kernels, and waking takes longer than most of a draft step's kernels do.
    """
    with suppress(OSError, AttributeError):  # torch may be built on another OpenMP
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)
