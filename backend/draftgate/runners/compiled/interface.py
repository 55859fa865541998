"""The inputs and outputs of the ONNX graph, on which the builder and the runner must agree.

    tokens     [rows, width]              int64
    positions  [rows, width]              int64
    write_at   [rows]                     int64  where in the cache a row's `width` tokens go
    mask       [rows, 1, width, length]   bool   which of the cache's first `length` cells each sees
    picks      [rows, picked]             int64  the tokens whose logits are wanted
    N.keys, N.values   [rows, kv_heads, cells, head_size], updated in place as N.keys.out, ...
    rope_cos, rope_sin [cells, head_size / 2], and the weights under the names of `weight_shapes`

    logits     [rows, picked, vocab]
    hidden     [rows, picked, hidden]     if a layer is tapped

The weights are inputs. That keeps a plan at a few megabytes and its build short at any model size.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from draftgate.model.architecture import Architecture
from draftgate.runners.compiled.manifest import ShapeLimits

UPDATED = ".out"


class OptimizationProfile(IntEnum):
    """The plan's optimisation profiles, in order."""

    PREFILL = 0  # one row of many tokens, with logits for one
    STEP = 1  # many rows of one or two tokens, with logits for one in each
    VERIFY = 2  # many rows of k + 1 tokens, with logits for all


def cache_names(architecture: Architecture) -> list[str]:
    return [
        f"{index}.{part}" for index in range(architecture.layers) for part in ("keys", "values")
    ]


def cache_cells(ranges: ShapeLimits) -> int:
    """Positions in a slot. Padding and idle rows also write, so they get positions past the context."""
    return -(-(ranges.max_model_len + ranges.verify_tokens) // 16) * 16


class GraphSession(Protocol):
    """A thin layer over the library that executes the graph: TensorRT or ONNX Runtime."""

    device: torch.device
    capturable: bool

    def bind(
        self, profile: OptimizationProfile, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
    ) -> Callable[[], None]:
        """Returns a function that runs the graph on these buffers, which the caller must keep alive.

        The tensors are contiguous, and shaped as above. A prefill's function is valid until the next
        bind.
        """
