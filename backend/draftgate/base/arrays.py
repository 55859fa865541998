"""Builds NumPy arrays on the host, and copies them to a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]

_ALIGNMENT = 16  # bytes; OpenAI Triton would recompile a kernel for a less aligned pointer


def table(rows: list[list[Any]], width: int = 1, dtype: Any = np.int64) -> NDArray[Any]:
    """Stacks rows of unequal length, padded with zeros to at least `width` columns."""
    result = np.zeros((len(rows), max(width, *map(len, rows))), dtype)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result


def on_device(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    if device.type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    # One copy from pinned memory. A copy from ordinary memory would wait for all queued GPU work.
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
    host = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for array, part in zip(arrays.values(), host.split(sizes), strict=True):
        part.numpy()[: array.nbytes] = array.ravel().view(np.uint8)
    parts = host.to(device, non_blocking=True).split(sizes)
    return {
        name: part[: array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for (name, array), part in zip(arrays.items(), parts, strict=True)
    }
