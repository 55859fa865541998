"""Graphs without a GPU. Like one, a trace freezes every Python value and keeps only its tensors."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from draftgate.base.fallbacks import Fallbacks
from draftgate.runners.graphs import GraphedRunner, Grid, Size
from draftgate.runners.pages import Capacity
from draftgate.runners.protocol import Output, Want
from tests.engine.test_tiny_models import mixed
from tests.support.script import drain, scripted, submit


class Table:
    """Logits from the token, its position and its row's count, in operations that a trace can hold."""

    device = torch.device("cpu")
    capacity = Capacity(4, 400, 64)
    capturable, mixes_prefill = True, False
    bytes_read = None

    def __init__(self, seed):
        self.table = torch.randn(9, 90, 9, generator=torch.Generator().manual_seed(seed))

    def forward(self, batch, want):
        return self.finish(self.body(batch, want), batch, want)

    def body(self, batch, want):
        positions = batch.starts[:, None] + torch.arange(batch.tokens.shape[1])
        logits = self.table[batch.tokens, positions] * (batch.counts > 0)[:, None, None]
        if want is Want.LAST:
            logits = logits.take_along_dim((batch.counts - 1).clamp(min=0)[:, None, None], 1)
        return Output(logits)

    def finish(self, held, batch, want):
        return Output(held.logits[: len(batch.tokens), : batch.tokens.shape[1]].clone())


def graphed(runner, want, capture, fallbacks):
    grid = Grid.of(runner.capacity, 7, 6 if want is Want.ALL else 2)
    return GraphedRunner(runner, want, grid, capture, fallbacks)


def answers(draft, target, overlaps=False):
    engine = scripted(draft, target, list("abcdefghi"), eos=[8], max_batch_size=7)
    engine.overlaps = overlaps
    extra = {"return_log_probs": True, "min_tokens": 4, "end_id": 8, "ignore_eos": True}
    drafters = ["model", "model", "model", "lookup"] * 2
    sent = [
        submit(engine, [n] * (n + 1), drafter=drafters[n], stream=True, **mixed(n) | extra)
        for n in range(8)
    ]
    drain(engine)
    return [(each.ids, each.origins, [update.log_probs for update in each]) for each in sent]


def test_graphs_from_start_up_replay_on_any_mix():
    captures = replays = 0

    def capture(work):
        nonlocal captures
        captures, trace = captures + 1, make_fx(lambda: work().logits)()

        def replay():
            nonlocal replays
            replays += 1
            return Output(trace())

        return replay

    fallbacks = Fallbacks()
    draft = graphed(Table(0), Want.LAST, capture, fallbacks)
    target = graphed(Table(1), Want.ALL, capture, fallbacks)
    at_start = captures
    assert answers(draft, target) == answers(Table(0), Table(1))
    assert (captures, fallbacks) == (at_start, {})
    assert replays > at_start + 40


def refusing(work):
    raise RuntimeError("operation not permitted when stream is capturing")


def freezing(work):
    result = work()
    return lambda: result


@pytest.mark.parametrize(("capture", "why"), [(refusing, "not permitted"), (freezing, "away from")])
def test_a_capture_that_fails_or_lies_is_done_without(capture, why, caplog):
    fallbacks = Fallbacks()
    draft = graphed(Table(0), Want.LAST, capture, fallbacks)
    target = graphed(Table(1), Want.ALL, capture, fallbacks)
    assert why in fallbacks["cuda_graphs"]
    assert caplog.text.count("without cuda_graphs") == 1
    assert answers(draft, target) == answers(Table(0), Table(1))


def test_doing_the_hosts_work_during_a_round_changes_no_update():
    assert answers(Table(0), Table(1), overlaps=True) == answers(Table(0), Table(1))


def test_a_stream_hears_of_a_round_while_the_next_runs_and_before_any_prefill():
    target = Table(1)
    engine = scripted(Table(0), target, list("abcdefghi"))
    engine.overlaps = True
    answer, heard, forward = submit(engine, [1], stream=True, max_tokens=30), [], target.forward
    target.forward = lambda batch, want: heard.append(len(answer)) or forward(batch, want)
    engine.step(), engine.step()
    assert (heard, len(answer)) == ([0, 0], 1)
    submit(engine, [1, 2, 3], max_tokens=1)
    engine.step()
    assert heard[2] == 2


def test_a_grid_rounds_each_field_up_and_covers_no_more_than_the_engine_can_ask():
    paged = Capacity(16, 1000, 4096)
    assert Grid.of(paged, 40, 17).cover(Size(5, 8, 4096)) == (6, 9, 4096)
    assert Grid.of(paged, 40, 17).cover(Size(33, 14, 4096)) == (40, 17, 4096)
    assert Grid.of(paged, 40, 17).cover(Size(41, 1, 4096)) is None
    linear = replace(paged, page_size=4096, pages=12)
    assert Grid.of(linear, 40, 6) == ([1, 2, 4, 8, 12], [1, 2, 4, 6], [512, 2048, 4096])
