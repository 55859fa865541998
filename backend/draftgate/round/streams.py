"""Gives a round to a device, and fetches its results once the host asks for them."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from draftgate.round.program import RoundOutput


class Fetched(NamedTuple):
    slots: int
    arrays: list[NDArray[Any]]
    seconds: float  # that the device spent on the round


Fetch = Callable[[], Fetched]  # waits until the round has ended


def submit_on_cpu(work: Callable[[], RoundOutput]) -> Fetch:
    began = time.perf_counter()
    slots, tensors = work()
    fetched = Fetched(slots, [each.numpy().copy() for each in tensors], time.perf_counter() - began)
    return lambda: fetched


def submit_on_cuda(work: Callable[[], RoundOutput]) -> Fetch:
    """The copy to the host is queued straight behind the round. So fetching it waits for this
    round alone, whatever has been launched since, and the next replay cannot overwrite it."""
    # A blocking event lets the thread sleep, where it would otherwise spin on a core.
    began, ended = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
    began.record()
    slots, tensors = work()
    pinned = [each.to("cpu", non_blocking=True) for each in tensors]
    ended.record()

    def fetch() -> Fetched:
        ended.synchronize()
        return Fetched(slots, [each.numpy() for each in pinned], began.elapsed_time(ended) / 1e3)

    return fetch
