"""Compiles for sm_90, through OpenAI Triton's own JIT, all that serving Qwen3-8B's shape launches.

Only the driver is a stand-in. It prints the kernels that start-up compiled, and those that traffic
compiled afterwards.
"""

import json
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftgate.model.gpu.attention import SplitAttention
from draftgate.model.gpu.folded import FoldedOps
from draftgate.model.gpu.fused import FusedOps
from draftgate.model.ops import BatchLayout
from draftgate.runners import kernel_choice
from draftgate.runners.protocol import Batch, ReturnLogits
from draftgate.runners.torch_runner import TorchRunner
from draftgate.verify.fused.check import sample_round
from draftgate.verify.fused.rejection_sampler import FusedRejectionSampler
from tests.support.gpu_path import META, intercept_launches, mixed_metadata, play_round, weightless

VOCAB, HEAD_ROWS = 151_669, 151_936
compiled = {}


class Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead(name, kernel, grid, *arguments, **constants):
    binary = kernel.run(*arguments, grid=grid, warmup=True, **constants)
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= 99 * 1024, name  # the least shared memory since Ampere
    compiled[binary.hash] = name


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=META)


def start_up(decoder):
    # Tensors with no values can be neither fetched nor masked. Neither changes what is launched.
    torch.Tensor.cpu = lambda self: self
    BatchLayout.flat = lambda self, by_row: by_row.flatten()
    for ops in (
        FusedOps(1e-6, SplitAttention(programs=1)),
        FusedOps(1e-6, SplitAttention()),
        FoldedOps(1e-6, SplitAttention()),
    ):
        kernel_choice._exercise(decoder, ops)
    sample_round(FusedRejectionSampler, VOCAB, (HEAD_ROWS, HEAD_ROWS), torch.bfloat16, META)


def traffic(decoder):
    for kind in (FusedOps, FoldedOps):
        runner = TorchRunner(decoder, kind(1e-6, SplitAttention()), 123_456, 40_960)
        for rows, width, pages in product((1, 3, 64), (1, 2, 5, 16, 17, 33, 300), (1, 16, 513)):
            batch = Batch(zeros(rows, width), zeros(rows), zeros(rows), zeros(rows, pages))
            runner.forward(batch, ReturnLogits.NONE if width > 17 else ReturnLogits.ALL)
    sampling = {}, {"greedy": 1}, {"penalised": 1, "min_tokens_left": 1}, {"top_k": 0, "top_p": 1}
    for rows, k, changes in product((1, 7, 16), (0, 1, 15), sampling):
        sampler = FusedRejectionSampler(mixed_metadata(rows, k, VOCAB, META, **changes))
        logits, hidden = (zeros(rows, k + 1, n, dtype=torch.bfloat16) for n in (HEAD_ROWS, 4096))
        play_round(sampler, [logits[:, :1]] * k, logits, hidden)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Hopper())
    intercept_launches(compile_instead)
    model = weightless("qwen3-8b")
    with torch.inference_mode():
        start_up(model)
        known = len(compiled)
        traffic(model)
    names = list(compiled.values())
    print(
        json.dumps({"triton": triton.__version__, "first": names[:known], "later": names[known:]})
    )
