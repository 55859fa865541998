"""Times single passes of a model, launched as a round launches them.

These overwrite the caches behind the scheduler's back, so no prefix may be cached at the time.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from draftgate.base.arrays import Arrays, on_device
from draftgate.runners.pages import PassBounds
from draftgate.runners.protocol import Batch, ReturnLogits, Runner

_FLAT_UNTIL = 3  # a curve is followed until a pass costs so many times the smallest one


class CostCurve:
    """The seconds that a pass takes, by its size."""

    def __init__(self, measured: dict[int, float]) -> None:
        sizes = sorted(measured)
        seconds = [measured[size] for size in sizes]
        self._seconds = np.interp(range(sizes[-1] + 1), sizes, seconds).tolist()

    def __call__(self, size: int) -> float:
        """Past the largest that was measured, a pass is bound by compute and grows in proportion."""
        largest = len(self._seconds) - 1
        return self._seconds[min(size, largest)] * max(1, size / largest)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def pass_arrays(runner: Runner, rows: int, start: int, width: int, length: int) -> Arrays | None:
    """A `Batch` of rows with room for `length` tokens each, or None if the cache cannot hold it."""
    capacity = runner.capacity
    pages = capacity.pages_for(length)
    if length > capacity.context or rows * pages > capacity.pages:
        return None
    return {
        "tokens": np.random.default_rng(0).integers(0, 32, (rows, width)),
        "starts": np.full(rows, start),
        "counts": np.full(rows, width),
        "pages": np.arange(rows * pages).reshape(rows, pages),
    }


def one_pass(runner: Runner, want: ReturnLogits, arrays: Arrays) -> Callable[[], object]:
    extent = PassBounds.of(arrays["pages"], int(arrays["starts"][0] + arrays["counts"][0]))
    return partial(runner.forward, Batch.of(on_device(arrays, runner.device), extent), want)


@torch.inference_mode()
def measure_curve(runner: Runner, want: ReturnLogits, sizes: list[tuple[int, int]]) -> CostCurve:
    """By tokens, from these (rows, width) in ascending order."""
    passes: dict[int, Callable[[], object]] = {}
    times: dict[int, float] = {}
    for rows, width in sizes:
        arrays = pass_arrays(runner, rows, 0, width, width)
        if arrays is None:
            break
        work = passes[rows * width] = one_pass(runner, want, arrays)
        if runner.device.type == "cuda":
            seconds_of(work, runner.device)  # cuBLAS chooses its kernel for the head
        times[rows * width] = seconds_of(work, runner.device)
        if times[rows * width] > _FLAT_UNTIL * times[1]:
            break
    # In turns, so that a slow spell of the machine does not bend the curve.
    for size, work in [*passes.items()] * 2:
        times[size] = min(times[size], seconds_of(work, runner.device))
    return CostCurve(times)


@torch.inference_mode()
def measure_prefill(runner: Runner, chunk_tokens: int) -> float:
    """Seconds for each token."""
    width = min(chunk_tokens, runner.capacity.context, 256 if runner.device.type == "cuda" else 64)
    arrays = pass_arrays(runner, 1, 0, width, width)
    assert arrays is not None, "a cache holds one whole context"
    read = one_pass(runner, ReturnLogits.NONE, arrays)
    return min(seconds_of(read, runner.device) for _ in range(2)) / width
