"""Which GPU kernels serve a decoder: the fastest that match plain torch on this device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftgate.base.errors import SetupError, require_extra
from draftgate.base.fallbacks import Fallbacks
from draftgate.model.decoder import Decoder
from draftgate.model.ops import PAGE_SIZE, Ops, PlainOps
from draftgate.runners.graphs import Capture, GraphedRunner, Grid
from draftgate.runners.probe import relative_error, run_probe
from draftgate.runners.protocol import Batch, Want
from draftgate.runners.timing import one_pass, pass_arrays, seconds_of
from draftgate.runners.torch_runner import TorchRunner

if TYPE_CHECKING:
    from draftgate.model.gpu.folded import FoldedOps
    from draftgate.model.gpu.fused import FusedOps

_TOLERANCE = 0.05
# Chunks of one sequence. They cross pages and blocks of keys, and reach each size of attention's tile.
_CHUNKS = (70, 2, 3, 6, 13, 24, 40, 1)
_TIMED_ROWS, _TIMINGS = (1, 16, 32), 10


def choose_ops(
    decoder: Decoder, fallbacks: Fallbacks, folded: bool = False, race: Capture | None = None
) -> Ops:
    """`folded` asks for the folded products. With `race`, they serve where they prove faster."""
    eps = decoder.architecture.norm_eps
    chosen: Ops = PlainOps(eps)
    with fallbacks.attempt("gpu_kernels"):
        require_extra("cuda", "triton")
        from draftgate.model.gpu.attention import FlashAttention, SplitAttention
        from draftgate.model.gpu.folded import FoldedOps
        from draftgate.model.gpu.fused import FusedOps

        check = _checker(decoder)
        check(FusedOps(eps, SplitAttention(programs=1)))  # what a large batch launches
        fused = FusedOps(eps, SplitAttention())
        check(fused)
        if find_spec("flash_attn_interface"):
            with fallbacks.attempt("flash_attention"):
                check(flash := FusedOps(eps, FlashAttention()))
                fused = flash
        chosen = fused
        if folded or race:
            with fallbacks.attempt("folded_kernels"):
                check(rival := FoldedOps(eps, fused.attention))
                if race and not folded:
                    rival.most_tokens = _winning_rows(decoder, rival, fused, race)
                chosen = rival
    return chosen


def _checker(decoder: Decoder) -> Callable[[Ops], None]:
    # Two layers exercise every kernel, and leave rounding no depth to grow in.
    layers = list(decoder.layers)[:2]
    shape = replace(decoder.architecture, layers=len(layers))
    shallow = replace(decoder, architecture=shape, layers=layers)
    expected = _exercise(shallow, PlainOps(shape.norm_eps))

    def check(ops: Ops) -> None:
        if (error := relative_error(_exercise(shallow, ops), expected)) > _TOLERANCE:
            raise SetupError(f"the logits are {error:.0%} away from plain torch's on this device")

    return check


@torch.inference_mode()
def _exercise(decoder: Decoder, ops: Ops) -> Tensor:
    """Logits from the probe and from the chunks, over a cache whose unwritten cells hold NaN."""
    vocab_size, length = len(decoder.embedding), sum(_CHUNKS)
    runner = TorchRunner(decoder, ops, length, length)
    runner.cache.fill_(torch.nan)
    logits = [run_probe(runner, vocab_size).logits]
    tokens = torch.arange(length, device=runner.device)[None] * 7 % vocab_size
    pages = torch.arange(runner.capacity.pages, device=runner.device).flip(0)[None]
    start = tokens.new_zeros(1)
    for chunk in tokens.split(_CHUNKS, 1):
        count = torch.full_like(start, chunk.shape[1])
        logits.append(runner.forward(Batch(chunk, start, count, pages), Want.LAST).logits[0])
        start = start + count
    return torch.cat([each.float().cpu() for each in logits])


@torch.inference_mode()
def _winning_rows(
    decoder: Decoder, folded: "FoldedOps", fused: "FusedOps", capture: Capture
) -> int:
    """The most rows up to which a draft step is faster with the folded products, or 0."""

    def seconds(ops: Ops, rows: int) -> float:
        runner = TorchRunner(decoder, ops, rows * PAGE_SIZE, 2 * PAGE_SIZE)
        grid = Grid([rows], [1], [runner.capacity.context])
        graphed = GraphedRunner(runner, Want.LAST, grid, capture, Fallbacks())
        arrays = pass_arrays(graphed, rows, 0, 1, 1)
        assert arrays is not None
        timed = partial(seconds_of, one_pass(graphed, Want.LAST, arrays), runner.device)
        return min(timed() for _ in range(_TIMINGS))

    most = 0
    for rows in _TIMED_ROWS:
        if seconds(folded, rows) >= seconds(fused, rows):
            break
        most = rows
    return most
