"""Loads a decoder whose linear layers and attention run on our CPU kernels."""

import ctypes
from functools import cache

import numpy as np
import torch
from torch.nn.functional import linear

from draftgate.base.errors import SetupError
from draftgate.base.progress import Report, silent
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.cpu.int8 import quantized_matrices
from draftgate.model.cpu.library import best_kernels
from draftgate.model.cpu.matrix import Arena, Int8Matrix, PackedLinear
from draftgate.model.cpu.ops import CpuOps
from draftgate.model.cpu.quantize import quantize
from draftgate.model.decoder import Decoder
from draftgate.model.linear import Linear
from draftgate.model.weights import Weights, matrix_shapes

_TOLERANCES = {"exact": 1e-5, "int8": 0.03}


def checked_kernels(report: Report = silent) -> ctypes.CDLL:
    """Returns the kernels. Raises SetupError unless they compile and multiply correctly."""
    report("Preparing the CPU kernels", 0, 1)
    try:
        with torch.autocast("cpu", enabled=False):
            return _checked(best_kernels())
    finally:
        report("Preparing the CPU kernels", 1, 1)


@cache
def _checked(kernels: ctypes.CDLL) -> ctypes.CDLL:
    random = np.random.default_rng(0).standard_normal((2, 40, 200), np.float32)
    weight, inputs = torch.from_numpy(random)
    expected = linear(inputs, weight)
    for kind, stored in (("exact", weight), ("int8", quantize(weight, inputs))):
        found = PackedLinear(kernels, Arena(), stored, None, weight.shape[1])(inputs)
        if not (found - expected).norm() < _TOLERANCES[kind] * expected.norm():
            raise SetupError(f"the CPU kernels give wrong {kind} products on this machine")
    return kernels


def load_decoder(
    checkpoint: Checkpoint, kernels: ctypes.CDLL, int8: bool, report: Report
) -> tuple[Decoder, CpuOps]:
    weights, arena = Weights(checkpoint, torch.device("cpu")), Arena()
    shape, shapes = checkpoint.architecture, matrix_shapes(checkpoint.architecture)
    packed: dict[str, PackedLinear] = {}

    def take(name: str, matrix: torch.Tensor | Int8Matrix) -> None:
        """matrix: [outputs, inputs]."""
        packed[name] = PackedLinear(
            kernels, arena, matrix, weights.get(f"{name}.bias"), shapes[name][1]
        )
        report(f"Loading {checkpoint.name}", len(packed), len(shapes))

    def made(name: str) -> tuple[Linear, int]:
        return packed[name], packed[name].nbytes

    if int8:
        quantized_matrices(checkpoint, take)
    else:
        for name in shapes:
            take(name, weights.product(name)[0])
    # With int8 weights, a float16 cache adds no noticeable error, and halves what attention reads.
    ops = CpuOps(shape.norm_eps, kernels, torch.float16 if int8 else torch.float32)
    return Decoder.of(weights, torch.float32, made), ops
