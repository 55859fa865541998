"""What a CUDA graph needs of a round, checked without a GPU."""

import dataclasses
from collections import defaultdict

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from draftgate.drafters.protocol import Kit
from draftgate.drafters.registry import usable
from draftgate.engine.round import Speculator
from draftgate.model import fused
from draftgate.model.decoder import Decoder
from draftgate.model.pivot_head import PivotHead
from draftgate.model.stored import open_checkpoint
from draftgate.runners.launch import Graphed, bucket, on_device
from draftgate.runners.pages import Capacity
from draftgate.runners.protocol import Output, Want
from draftgate.runners.torch_runner import TorchRunner
from tests.engine.test_tiny_models import mixed
from tests.support import tiny
from tests.support.script import drain, scripted, submit


class Lookup:
    """Logits from the token and its position, in tensor operations that a trace can hold."""

    device = torch.device("cpu")
    capacity = Capacity(4, 400, 64)
    capturable, mixes_prefill = True, False

    def __init__(self, seed):
        self.table = torch.randn(9, 90, 9, generator=torch.Generator().manual_seed(seed))

    def forward(self, batch, want):
        logits = self.table[
            batch.tokens, batch.starts[:, None] + torch.arange(batch.tokens.shape[1])
        ]
        if want is Want.LAST:
            logits = logits.take_along_dim((batch.counts - 1).clamp(min=0)[:, None, None], 1)
        return Output(logits)


def test_a_recorded_round_replays_on_new_inputs():
    """Like a CUDA graph, a trace freezes every Python value and keeps only its tensors' addresses."""
    replays = 0

    def capture(work):
        trace = make_fx(lambda: work())()

        def replay():
            nonlocal replays
            replays += 1
            return trace()

        return replay

    def run(graphed):
        engine = scripted(Lookup(0), Lookup(1), list("abcdefghi"), eos=[8], max_batch_size=7)
        if graphed:
            engine.launcher = Graphed(torch.device("cpu"), capture)
        extra = {"return_log_probs": True, "min_tokens": 4, "end_id": 8, "ignore_eos": True}
        drafters = ["model", "model", "model", "lookup"] * 2
        answers = [
            submit(engine, [n] * (n + 1), drafter=drafters[n], **mixed(n) | extra) for n in range(8)
        ]
        drain(engine)
        return [(each.ids, each.origins, each[-1].log_probs) for each in answers]

    assert run(graphed=True) == run(graphed=False)
    assert replays > 15


def test_a_round_reads_nothing_back_to_the_host(draft, target, head, monkeypatch):
    """Tensors on the meta device have no values, so anything that asks for one raises."""
    engine = tiny.engine(draft, target, pivot_head=head)
    launches, launch = [], engine.launcher
    engine.launcher = lambda shape, work, arrays: (
        launches.append((shape, arrays)) or launch(shape, work, arrays)
    )
    for index in range(8):
        submit(
            engine,
            [5, 6, 5],
            drafter="lookup" if index == 3 else "model",
            **mixed(index) | {"return_log_probs": True, "min_tokens": 4, "end_id": 2},
        )
    engine.step()
    ((shape, arrays),) = launches

    meta, checkpoint = torch.device("meta"), open_checkpoint(target)
    for name in ("add_norm", "rotate_and_cache", "attend", "gate"):
        monkeypatch.setattr(fused.kernels, name, defaultdict(lambda: lambda *args, **kwargs: None))
    runner = TorchRunner(
        Decoder.load(checkpoint, meta, torch.bfloat16), fused.FusedOps(1e-6), 64, 64, (1,)
    )
    kit = Kit(runner, prefix_reuse=True, prefill_tokens=64)
    drafters = {name: kind(kit) for name, kind in usable(with_draft_model=True).items()}
    speculator = Speculator(runner, drafters, 64, 4, PivotHead.load(head, checkpoint).to(meta))
    packed = speculator.run(dataclasses.replace(shape, rejections=True), on_device(arrays, meta))
    assert packed.shape == (8, 3 * 6 + 2 + 3 + 32)


@pytest.mark.parametrize(
    ("size", "expected"), [(1, 1), (2, 2), (3, 3), (5, 6), (7, 8), (13, 16), (33, 48)]
)
def test_buckets(size, expected):
    assert bucket(size) == expected
