"""Graphs of single passes and of whole rounds, without a GPU."""

from dataclasses import replace

import pytest
import torch

from draftgate.assembly import loading
from draftgate.base.fallbacks import Fallbacks
from draftgate.base.progress import silent
from draftgate.round.program import RoundProgram
from draftgate.runners import job
from draftgate.runners.graphs import GraphedRunner, GraphSizes, PassSize
from draftgate.runners.pages import CacheCapacity
from draftgate.runners.protocol import Output, ReturnLogits
from draftgate.verify.rejection_sampler import PlainRejectionSampler
from tests.engine.test_tiny_models import mixed
from tests.support import recording, tiny
from tests.support.script import drain, scripted, submit


class Table:
    """Logits from the token, its position and its row's count, in operations that a graph can hold."""

    device = torch.device("cpu")
    capacity = CacheCapacity(4, 400, 64)
    capturable, mixes_prefill = True, False
    bytes_read = None

    def __init__(self, seed):
        self.table = torch.randn(9, 90, 9, generator=torch.Generator().manual_seed(seed))

    def forward(self, batch, want):
        return self.finish(self.body(batch, want), batch, want)

    def body(self, batch, want):
        positions = batch.starts[:, None] + torch.arange(batch.tokens.shape[1])
        logits = self.table[batch.tokens, positions] * (batch.counts > 0)[:, None, None]
        if want is ReturnLogits.LAST:
            logits = logits.take_along_dim((batch.counts - 1).clamp(min=0)[:, None, None], 1)
        return Output(logits)

    def finish(self, held, batch, want):
        return Output(held.logits[: len(batch.tokens), : batch.tokens.shape[1]].clone())


def graphed(runner, want, capture, fallbacks):
    grid = GraphSizes.of(runner.capacity, 7, 6 if want is ReturnLogits.ALL else 2)
    return GraphedRunner(runner, want, grid, capture, fallbacks)


def engine_over(draft, target):
    return scripted(draft, target, list("abcdefghi"), eos=[8], max_batch_size=7)


def answers(draft, target):
    return answers_of(engine_over(draft, target))


def answers_of(engine):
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
        captures, recorded = captures + 1, recording.capture(work)

        def replay():
            nonlocal replays
            replays += 1
            return recorded()

        return replay

    fallbacks = Fallbacks()
    draft = graphed(Table(0), ReturnLogits.LAST, capture, fallbacks)
    target = graphed(Table(1), ReturnLogits.ALL, capture, fallbacks)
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
    draft = graphed(Table(0), ReturnLogits.LAST, capture, fallbacks)
    target = graphed(Table(1), ReturnLogits.ALL, capture, fallbacks)
    assert why in fallbacks["cuda_graphs"]
    assert caplog.text.count("without cuda_graphs") == 1
    assert answers(draft, target) == answers(Table(0), Table(1))


@pytest.mark.parametrize("ahead", [False, True])
def test_graphs_of_whole_rounds_serve_any_mix(monkeypatch, ahead):
    expected, engine = answers(Table(0), Table(1)), engine_over(Table(0), Table(1))
    engine.executor.graphs.capture(recording.capture, 6, silent)
    engine.runs_ahead, in_pieces, run = ahead, [], RoundProgram.run
    monkeypatch.setattr(
        RoundProgram, "run", lambda *given: in_pieces.append(given[1]) or run(*given)
    )
    assert answers_of(engine) == expected
    # Only a look-up that is longer than the model's drafts is left out, as it would add draft steps.
    for plan in in_pieces:
        assert plan.widths[engine.drafters["lookup"]] > plan.widths[engine.drafters["model"]]
    assert len(in_pieces) < len(engine.batch_sizes) / 2


@pytest.mark.parametrize(
    "settings", [{"top_logprobs": 2}, {"bad_words": ["c"]}, {"num_draft_tokens": 3}], ids=str
)
def test_a_round_that_no_graph_holds_runs_piece_by_piece_among_those_that_do(settings):
    def run(engine):
        common = {"num_draft_tokens": 2, "seed": 1, "temperature": 1, "end_id": -1}
        sent = [
            submit(engine, [1], max_tokens=30, **common),
            submit(engine, [2], max_tokens=9, **common | settings),
        ]
        drain(engine)
        return [(each.ids, each[-1].entries) for each in sent]

    engine = engine_over(Table(0), Table(1))
    engine.executor.graphs.capture(recording.capture, 2, silent)
    engine.runs_ahead = True
    assert run(engine) == run(engine_over(Table(0), Table(1)))


@pytest.mark.parametrize(("capture", "why"), [(refusing, "not permitted"), (freezing, "differs")])
def test_where_whole_rounds_cannot_be_captured_the_pieces_serve(monkeypatch, caplog, capture, why):
    monkeypatch.setattr(job, "capture_on", lambda device: capture)
    monkeypatch.setattr(PlainRejectionSampler, "capturable", True)
    engine, load = (
        engine_over(Table(0), Table(1)),
        job.LoadJob(None, None, tiny.split_options({})[0]),
    )
    loading._capture_rounds(engine, load)
    assert why in load.fallbacks["round_graphs"]
    assert caplog.text.count("without round_graphs") == 1
    assert not engine.executor.graphs
    assert answers_of(engine) == answers(Table(0), Table(1))


def test_a_grid_rounds_each_field_up_and_covers_no_more_than_the_engine_can_ask():
    paged = CacheCapacity(16, 1000, 4096)
    assert GraphSizes.of(paged, 40, 17).cover(PassSize(5, 8, 4096)) == (6, 9, 4096)
    assert GraphSizes.of(paged, 40, 17).cover(PassSize(33, 14, 4096)) == (40, 17, 4096)
    assert GraphSizes.of(paged, 40, 17).cover(PassSize(41, 1, 4096)) is None
    linear = replace(paged, page_size=4096, pages=12)
    assert GraphSizes.of(linear, 40, 6) == ([1, 2, 4, 8, 12], [1, 2, 4, 6], [512, 2048, 4096])
