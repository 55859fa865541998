"""Times single passes of a model, launched as a round launches them.

These overwrite the caches behind the scheduler's back, so no prefix may be cached at the time.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from draftgate.engine.pacer import Costs
from draftgate.runners.launch import Arrays, Launcher, extent
from draftgate.runners.protocol import Batch, Runner, Want

_FLAT_UNTIL = 3  # a curve is followed until a pass costs so many times the smallest one


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    began = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - began


def pass_arrays(runner: Runner, rows: int, start: int, width: int, length: int) -> Arrays | None:
    """A `Batch` of rows with room for `length` tokens each, or None if the cache cannot hold it."""
    capacity = runner.capacity
    pages = -(-length // capacity.page_size)
    if length > capacity.context or rows * pages > capacity.pages:
        return None
    return {
        "tokens": np.random.default_rng(0).integers(0, 32, (rows, width)),
        "starts": np.full(rows, start),
        "counts": np.full(rows, width),
        "pages": np.arange(rows * pages).reshape(rows, pages),
    }


def one_pass(
    launcher: Launcher, runner: Runner, want: Want, arrays: Arrays
) -> Callable[[], object]:
    bounds = extent(
        runner.capacity, arrays["pages"], int(arrays["starts"][0] + arrays["counts"][0])
    )

    def work(inputs: dict[str, Tensor]) -> Tensor:
        # A graph keeps its result alive, so only a sliver of the logits is returned.
        return runner.forward(Batch.of(inputs, bounds), want).logits[:1, :1, :1].clone()

    return lambda: launcher((id(runner), want, bounds), work, arrays)


@torch.inference_mode()
def measure_costs(launcher: Launcher, target: Runner, draft: Runner, max_batch_size: int) -> Costs:
    batches = [1 << power for power in range(max_batch_size.bit_length())]
    blocks = [(1, 1), (1, 2), *((rows, width) for rows in batches for width in (4, 6))]
    return Costs(
        target=_curve(launcher, target, Want.ALL, blocks),
        draft=_curve(launcher, draft, Want.LAST, [(rows, 1) for rows in batches]),
    )


def _curve(
    launcher: Launcher, runner: Runner, want: Want, sizes: list[tuple[int, int]]
) -> dict[int, float]:
    """Seconds by tokens, for these (rows, width) in ascending order."""
    repeats = 5 if runner.device.type == "cuda" else 2  # there, the first two compile and capture
    curve: dict[int, float] = {}
    for rows, width in sizes:
        arrays = pass_arrays(runner, rows, 0, width, width)
        if arrays is None:
            break
        work = one_pass(launcher, runner, want, arrays)
        curve[rows * width] = min(seconds_of(work, runner.device) for _ in range(repeats))
        if curve[rows * width] > _FLAT_UNTIL * curve[1]:
            break
    return curve
