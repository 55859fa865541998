"""Steps an engine on a thread of its own."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from draftgate.engine.core import Engine
from draftgate.engine.generation import Generation, Listener


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="draftgate-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        prompt: list[int],
        settings: Mapping[str, Any],
        listener: Listener,
        until_rejection: bool = False,
    ) -> Generation:
        generation = self.engine.submit(prompt, settings, listener, until_rejection)
        self._wake.set()
        return generation

    def close(self) -> None:
        """Cancel what is in flight, and return once every listener has its final update."""
        self.engine.cancel_all()
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        device = self.engine.pair.target.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # the current device belongs to the thread
            torch.cuda.current_blas_handle()  # so does this, and it cannot be made inside a capture
        while self.engine.busy or not self._closing:
            if self.engine.busy:
                self.engine.step()
            else:
                self._wake.wait()
                self._wake.clear()
