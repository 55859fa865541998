"""Where the engine's thread spends its processor time. Waiting for a device is not counted."""

from collections import defaultdict
from time import thread_time
from typing import Literal

Part = Literal[
    "scheduling",
    "choosing k",
    "prefill",
    "staging inputs",
    "program",  # on a GPU, launching it; on a CPU, the passes and the verifier themselves
    "reading",
    "committing",
    "reporting",
]


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self.device_seconds = 0.0  # of the rounds that were read, by the device's own clock
        self._last = 0.0

    def reset(self) -> None:
        self.seconds.clear()
        self.device_seconds = 0.0

    def start(self) -> None:
        self._last = thread_time()

    def lap(self, part: Part) -> None:
        """The time since the start or the last lap went on this part."""
        now = thread_time()
        self.seconds[part] += now - self._last
        self._last = now
