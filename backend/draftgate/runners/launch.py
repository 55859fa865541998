"""Runs a function of tensors on host arrays: directly, or by replaying its CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftgate.runners.pages import Capacity, Extent

Arrays = dict[str, NDArray[Any]]
Work = Callable[[dict[str, Tensor]], Tensor]
Replay = Callable[[], Tensor]

_ALIGNMENT = 16  # OpenAI Triton compiles another kernel for a pointer that is less aligned
_MOST_GRAPHS = 128


class Launcher(Protocol):
    def __call__(self, key: Hashable, work: Work, arrays: Arrays) -> Tensor:
        """Equal keys promise equal work. The result is valid until the next call."""


def on_device(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}


class Direct:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, key: Hashable, work: Work, arrays: Arrays) -> Tensor:
        return work(on_device(arrays, self._device))


class _Graph:
    """Inputs at fixed addresses in one buffer, so that one copy uploads them all."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
        self._host = torch.empty(sum(sizes), dtype=torch.uint8)
        self._device = torch.empty_like(self._host, device=device)
        self._host_arrays = {
            name: view.numpy() for name, view in _views(self._host, arrays, sizes).items()
        }
        self.inputs = _views(self._device, arrays, sizes)
        self.replay: Replay | None = None

    def upload(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            np.copyto(self._host_arrays[name], array)
        self._device.copy_(self._host)


def _views(buffer: Tensor, arrays: Arrays, sizes: list[int]) -> dict[str, Tensor]:
    """buffer: [bytes]."""
    return {
        name: part[: array.nbytes].view(torch.from_numpy(array).dtype).view(array.shape)
        for (name, array), part in zip(arrays.items(), buffer.split(sizes), strict=True)
    }


class Graphed:
    """Runs each kind of work directly the first time, and from a graph ever after.

    The direct run compiles the kernels, which a capture cannot do. Capturing on demand, not at
    start-up, is what lets any mix of verifiers and sampling settings have a graph of its own.
    """

    def __init__(self, device: torch.device, capture: Callable[[Replay], Replay]) -> None:
        self._device = device
        self._capture = capture
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def __call__(self, key: Hashable, work: Work, arrays: Arrays) -> Tensor:
        key = key, tuple((name, array.shape) for name, array in arrays.items())
        known = self._graphs.pop(key, None)
        graph = known or _Graph(arrays, self._device)
        graph.upload(arrays)
        if known and graph.replay is None:
            graph.replay = self._capture(lambda: work(graph.inputs))
        result = graph.replay() if graph.replay else work(graph.inputs)
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return result


class CudaCapture:
    """All graphs share one memory pool: one runs at a time, and its result is read at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Triton's own threads use CUDA too, which the default mode would treat as an error.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        # A pool dies with its last graph, so one graph has to outlive every eviction.
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24...: few sizes, and at most a third is padding."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= size else power


def doubling(length: int) -> int:
    return max(256, 1 << (length - 1).bit_length())


def extent(capacity: Capacity, pages: NDArray[Any], length: int) -> Extent | None:
    """Rounded up, so that many passes share a graph. A paged cache needs none."""
    if not capacity.linear:
        return None
    return Extent(bucket(int(pages.max()) + 1), doubling(length))


def table(rows: list[list[Any]], width: int = 1, dtype: Any = np.int64) -> NDArray[Any]:
    """Rows of unequal length, padded with zeros to at least `width`."""
    result = np.zeros((len(rows), max(width, *map(len, rows))), dtype)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result
