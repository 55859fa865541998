"""Compiles each kernel to an sm_90 binary, with the arguments of real launches at Qwen3-8B's shape."""

from collections import defaultdict
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from draftgate.model import folded_kernels, kernels
from draftgate.model.folded import FoldedOps
from draftgate.model.linear import Dense
from draftgate.model.ops import HeadNorms, Layout

TYPES = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int64: "*i64",
    float: "fp32",
    int: "i32",
}


def compile_instead(kernel, *arguments, num_warps=4, **constants):
    kinds = [TYPES[getattr(each, "dtype", type(each))] for each in arguments]
    signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024  # the least shared memory since Ampere
    print(kernel.__name__)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


if __name__ == "__main__":
    for module in (kernels, folded_kernels):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction):
                launch = partial(compile_instead, kernel)
                setattr(module, name, defaultdict(lambda launch=launch: launch))
    ops, index = FoldedOps(1e-6), empty(1, dtype=torch.int64)
    ops.expand(empty(32, 4096), None, empty(4096), Dense(empty(2 * 12288, 4096), empty(2 * 12288)))
    ops.contract(empty(1, 4096), empty(1, 12288), Dense(empty(4096, 12288), None))
    ops.add_norm(empty(1, 4096), empty(1, 4096), empty(4096))
    ops.gate(empty(1, 2 * 12288))
    for width, pages in ((1, 1), (1, 32), (300, 32)):
        layout = Layout(
            empty(width, 2, 64, dtype=torch.float32),
            index,
            index,
            index,
            index,
            empty(1, pages, dtype=torch.int64),
            width,
        )
        ops.attend(
            empty(width, 48, 128),
            HeadNorms(empty(128), empty(128)),
            empty(16, 1 << 21, 128),
            layout,
        )
