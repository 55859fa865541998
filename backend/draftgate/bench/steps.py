"""Times single passes of each model, as a round launches them, against the bandwidth floor."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from draftgate.bench.results import StepCost
from draftgate.engine.core import Engine
from draftgate.engine.inputs import extent
from draftgate.engine.launch import Arrays, on_device
from draftgate.errors import SetupError
from draftgate.runners.protocol import Batch, Runner, Want

_COPY_BYTES = 1 << 29  # far more than any processor's caches
_SECONDS_PER_FIGURE = 2.0
_FEWEST_REPEATS, _MOST_REPEATS = 5, 100


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    once(), once()  # the first compiles and the second captures
    times = [once() for _ in range(_FEWEST_REPEATS)]
    while sum(times) < _SECONDS_PER_FIGURE and len(times) < _MOST_REPEATS:
        times.append(once())
    return statistics.median(times)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, counting both the read and the write of a plain copy."""
    source = torch.ones(_COPY_BYTES // 4, device=device)
    destination = torch.empty_like(source)
    return 2 * _COPY_BYTES / median_seconds(lambda: destination.copy_(source), device)


@torch.inference_mode()
def step_costs(engine: Engine, rows: int, context: int, k: int, bandwidth: float) -> list[StepCost]:
    """This overwrites the caches behind the scheduler's back, so prefix reuse must be off."""
    target, draft = engine.pair.target, engine.pair.draft
    for runner in (target, draft):
        _fill(runner, rows, context, k + 1)
    passes = [
        ("draft step", draft, 1, Want.LAST),
        ("target step", target, 1, Want.ALL),
        ("verify pass", target, k + 1, Want.ALL),
    ]
    costs = []
    for name, runner, width, want in passes:
        seconds = _time_pass(
            engine, runner, want, _arrays(runner, rows, context, width, context + k + 1)
        )
        floor = runner.bytes_read(rows * context) / bandwidth
        costs.append(
            StepCost(
                name=name,
                batch_size=rows,
                milliseconds=seconds * 1e3,
                floor_milliseconds=floor * 1e3,
            )
        )
    return costs


def _time_pass(engine: Engine, runner: Runner, want: Want, arrays: Arrays) -> float:
    bounds = extent(
        runner.capacity, arrays["pages"], int(arrays["starts"][0] + arrays["counts"][0])
    )

    def work(inputs: dict[str, Tensor]) -> Tensor:
        return runner.forward(Batch.of(inputs, bounds), want).logits

    return median_seconds(lambda: engine.launcher((id(runner), want), work, arrays), runner.device)


def _fill(runner: Runner, rows: int, context: int, spare: int) -> None:
    arrays = _arrays(runner, rows, 0, context, context + spare)
    for row in range(rows):
        one = {name: array[row : row + 1] for name, array in arrays.items()}
        runner.forward(Batch.of(on_device(one, runner.device)), Want.NONE)


def _arrays(runner: Runner, rows: int, start: int, width: int, length: int) -> Arrays:
    capacity = runner.capacity
    pages = -(-length // capacity.page_size)
    if length > capacity.context or rows * pages > capacity.pages:
        raise SetupError(
            f"the KV cache cannot hold {rows} sequences of {length} tokens. "
            "Lower --batch-size or --context."
        )
    return {
        "tokens": np.random.default_rng(0).integers(0, 32, (rows, width)),
        "starts": np.full(rows, start),
        "counts": np.full(rows, width),
        "pages": np.arange(rows * pages).reshape(rows, pages),
    }
