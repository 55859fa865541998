"""A linear layer whose weights are packed in the layout that product.cpp reads."""

import ctypes
import mmap
from contextlib import suppress
from ctypes import c_int64, c_void_p
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

PANEL, GROUP, RUN = 16, 64, 32  # as in product.cpp
_STORAGES = [torch.float32, torch.float16, torch.bfloat16, torch.uint8]
_ARENA_BYTES, _CACHE_LINE = 64 << 20, 64


class Epilogue(IntEnum):
    """What the kernel does with the result of a matrix multiplication."""

    STORE = 0
    ADD = 1  # adds the result to `out`
    GATE = 2  # SwiGLU: SiLU of the result's first half, times its second half


class Int8Matrix(NamedTuple):
    """A quantised matrix, as `quantize.py` makes it. Its inputs are padded to whole groups."""

    weights: Tensor  # [outputs, padded inputs] int8, scaled so that 16-bit sums cannot overflow
    scales: Tensor  # [outputs]
    smoothing: Tensor  # [padded inputs], multiplies each input row before its rotation


class _Matrix(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("weights", "scales", "smoothing", "bias")),
        *((name, c_int64) for name in ("inputs", "outputs", "storage")),
    ]


class Arena:
    """Allocates weights in huge pages where Linux allows, which saves a step many TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy(self, values: Tensor) -> Tensor:
        """values: any shape. The copy is contiguous."""
        size = -(-values.nbytes // _CACHE_LINE) * _CACHE_LINE
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, _ARENA_BYTES), mmap.MAP_PRIVATE)
            if size >= 64 << 10:  # a toy model is not worth a huge page
                with suppress(OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[: values.nbytes], self._free[size:]
        return taken.view(values.dtype).view(values.shape).copy_(values)


class PackedLinear:
    """A `Linear` on float32 activations. Its weights are int8, or keep their stored 16 or 32 bits."""

    def __init__(
        self,
        kernels: ctypes.CDLL,
        arena: Arena,
        weight: Tensor | Int8Matrix,
        bias: Tensor | None,
        inputs: int,
    ) -> None:
        """weight: [outputs, inputs]; bias: [outputs]."""
        scales = smoothing = None
        if isinstance(weight, Int8Matrix):
            scales, smoothing = _in_halves(weight.scales), weight.smoothing.clone()
            # Four weights of one output are moved as one int32. Flipping each sign bit then adds 128.
            weights = arena.copy(_in_panels(weight.weights.view(torch.int32))).view(torch.uint8)
            weights ^= 0x80
            self.outputs = len(weight.weights)
        else:
            weights = arena.copy(_in_panels(pad(_narrowest(weight), (0, -inputs % GROUP))))
            self.outputs = len(weight)
        self.inputs, self.nbytes = inputs, weights.nbytes
        bias = None if bias is None else _in_halves(bias.float())
        self._tensors = weights, scales, smoothing, bias  # the struct below only points to these
        self._matrix = _Matrix(
            *map(address, self._tensors), inputs, self.outputs, _STORAGES.index(weights.dtype)
        )
        self._address, self._product = ctypes.addressof(self._matrix), kernels.draftgate_product

    def __call__(self, inputs: Tensor) -> Tensor:
        """inputs: [tokens, inputs]."""
        if inputs.shape[1:] != (self.inputs,) or inputs.dtype != torch.float32:
            raise ValueError(
                f"expected float32 [tokens, {self.inputs}]; got {inputs.dtype} {inputs.shape}"
            )
        return self.into(inputs.new_empty(len(inputs), self.outputs), inputs.contiguous())

    def into(
        self,
        out: Tensor,
        inputs: Tensor,
        epilogue: Epilogue = Epilogue.STORE,
        norm: Tensor | None = None,
        eps: float = 0,
    ) -> Tensor:
        """out: [tokens, outputs], or half as wide for a gate; inputs: [tokens, inputs]; norm: [inputs].

        All must be contiguous float32, which is not checked: a draft step calls this 120 times.
        """
        self._product(
            self._address,
            inputs.data_ptr(),
            inputs.shape[0],
            address(norm),
            eps,
            epilogue,
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out


def address(tensor: Tensor | None) -> int | None:
    """tensor: any shape."""
    return None if tensor is None else tensor.data_ptr()


def _narrowest(weight: Tensor) -> Tensor:
    """weight: [outputs, inputs]. Converts it to 16 bits if that loses nothing, as is often so."""
    for dtype in (torch.bfloat16, torch.float16):
        if weight.dtype == dtype or (
            weight.itemsize > 2 and bool((weight.to(dtype) == weight).all())
        ):
            return weight.to(dtype)
    return weight.float()


def _in_halves(values: Tensor) -> Tensor:
    """values: [outputs, ...]. Returns [2, whole panels' outputs, ...], padded with zeros."""
    half = -(-len(values) // 2)
    if len(values) % (2 * PANEL) == 0:
        return values.unflatten(0, (2, half))
    halves = values.new_zeros(2, half + -half % PANEL, *values.shape[1:])
    halves[0, :half], halves[1, : len(values) - half] = values[:half], values[half:]
    return halves


def _in_panels(weight: Tensor) -> Tensor:
    """weight: [outputs, n]. Returns [2, panels, n, PANEL]."""
    return _in_halves(weight).unflatten(1, (-1, PANEL)).transpose(2, 3)
