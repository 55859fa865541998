"""Times each part of a round on the engine's thread, and the share of time that the device idles."""

import gc
import statistics
import time
from collections import Counter
from itertools import cycle

from draftgate.base.intervals import mean_interval
from draftgate.bench.results import HostTime
from draftgate.engine.core import Engine
from draftgate.engine.update import Update

_TURNS, _LEAST_ROUNDS, _SECONDS_A_TURN = 8, 4, 0.5


class _Streams:
    """Keeps a batch of streamed answers running. When one ends, another starts at once."""

    def __init__(
        self, engine: Engine, prompts: list[list[int]], rows: int, k: int, max_tokens: int
    ) -> None:
        self._engine, self._prompts, self._max_tokens = engine, cycle(prompts), max_tokens
        self._settings = {"num_draft_tokens": k, "temperature": 1, "stream": True, "end_id": -1}
        self._ended: list[Update] = []
        self.tokens = 0
        for row in range(rows):  # the lengths differ, so that the answers do not end together
            self._start(max(1, max_tokens - row * max_tokens // (2 * rows)))

    def run(self, seconds: float) -> int:
        """Step the engine for about this long, and return the number of rounds."""
        engine, deadline = self._engine, time.perf_counter() + seconds
        engine.batch_sizes.clear()
        while len(engine.batch_sizes) < _LEAST_ROUNDS or time.perf_counter() < deadline:
            engine.step()
            while self._ended:
                self._ended.pop().result()
                self._start(self._max_tokens)
            if len(engine.batch_sizes) == engine.batch_sizes.maxlen:
                break
        return len(engine.batch_sizes)

    def _start(self, max_tokens: int) -> None:
        self._engine.submit(
            next(self._prompts), self._settings | {"max_tokens": max_tokens}, self._hear
        )

    def _hear(self, update: Update) -> None:
        self.tokens += len(update.token_ids)
        if update.final:
            self._ended.append(update)


def time_host(
    engine: Engine, prompts: list[list[int]], rows: int, k: int, max_tokens: int
) -> HostTime:
    streams, stopwatch = _Streams(engine, prompts, rows, k, max_tokens), engine.stopwatch
    streams.run(_SECONDS_A_TURN)
    # On a CPU, this thread also runs the round and the prefill. Count those as the device's work.
    on_cpu = engine.pair.target.device.type == "cpu"
    of_device = ({"prefill"} if engine.runs_ahead else {"prefill", "program"}) if on_cpu else set()
    parts: list[dict[str, float]] = []
    idle, totals = [], Counter[str]()
    gc.freeze()  # as a server does, because a full collection takes as long as twenty rounds
    for _ in range(_TURNS):
        stopwatch.reset()
        streams.tokens, began = 0, time.perf_counter()
        rounds = streams.run(_SECONDS_A_TURN)
        seconds = time.perf_counter() - began
        spent = stopwatch.seconds.items()
        parts.append({part: each / rounds * 1e3 for part, each in spent if part not in of_device})
        idle.append(max(0, 1 - stopwatch.device_seconds / seconds))
        totals.update(tokens=streams.tokens, rounds=rounds, microseconds=round(seconds * 1e6))
    gc.unfreeze()
    engine.stop_all()
    host = [sum(each.values()) for each in parts]
    return HostTime(
        batch_size=rows,
        milliseconds=statistics.mean(host),
        interval=mean_interval(host),
        parts={name: statistics.mean(each.get(name, 0) for each in parts) for name in parts[0]},
        round_milliseconds=totals["microseconds"] / totals["rounds"] / 1e3,
        idle_share=statistics.mean(idle),
        idle_interval=mean_interval(idle),
        tokens_per_second=totals["tokens"] / totals["microseconds"] * 1e6,
    )
