"""What a round may cost on a GPU, counted from the real code at the Qwen3 shapes, with no weights."""

import math
import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftgate.base.options import ModelOptions
from draftgate.bench.arrivals import mixed_settings
from draftgate.engine.core import Engine, Pair
from draftgate.engine.round import Launched
from draftgate.model.gpu.attention import SplitAttention
from draftgate.model.gpu.folded import FoldedOps
from draftgate.model.gpu.fused import FusedOps
from draftgate.model.stored import open_checkpoint
from draftgate.runners import graphs, job
from draftgate.runners.job import LoadJob
from draftgate.runners.memory import working_bytes
from draftgate.runners.protocol import Batch, Output, Want
from draftgate.runners.torch_runner import TorchRunner
from draftgate.text.streaming import Vocabulary
from draftgate.verify.fused.referee import FusedReferee
from draftgate.verify.referee import BY_SLOT, PlainReferee, Referee
from draftgate.verify.rules import RULES
from tests.support import tiny
from tests.support.gpu_path import META, intercept_launches, mixed_brief, play_round, weightless
from tests.support.script import harmless, submit

VOCAB, CONTEXT, GIB = 151_936, 40_960, 2**30
JOB = LoadJob(
    *map(open_checkpoint, ("qwen3-0.6b", "qwen3-8b")),
    ModelOptions(max_batch_size=64),
    fused_verifier=True,
)


class Ledger(TorchDispatchMode):
    """Counts torch's operators that would launch a kernel, and the bytes that are alive."""

    def __init__(self):
        super().__init__()
        self.launches, self.alive, self.peak = [], {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        tensors = [each for each in tree_leaves(result) if torch.is_tensor(each) and each.is_meta]
        given = {
            id(each.untyped_storage()) for each in tree_leaves(arguments) if torch.is_tensor(each)
        }
        fresh = [
            each.untyped_storage() for each in tensors if id(each.untyped_storage()) not in given
        ]
        if (fresh or (tensors and operator._schema.is_mutable)) and "empty" not in operator.name():
            self.launches.append((operator.name(), None))
        for storage in fresh:
            self.alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.fixture
def ledger(monkeypatch):
    made = Ledger()
    intercept_launches(
        lambda name, _, grid, *__, **___: made.launches.append((name, grid)), monkeypatch.setattr
    )
    monkeypatch.setattr(graphs, "check_replay", lambda found, expected: None)
    with torch.inference_mode():
        yield made


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=META)


def batch(rows, width, context=CONTEXT):
    return Batch(zeros(rows, width), zeros(rows), zeros(rows), zeros(rows, context // 16))


def runner(name, kind=FusedOps, layers=2, taps=()):
    ops = kind(1e-6, SplitAttention())
    return TorchRunner(weightless(name, layers), ops, 200_000, CONTEXT, taps)


class Shaped:
    """Has a real runner's capacity, which is all that decides its graphs, and costs nothing."""

    device = torch.device("cpu")
    capturable, mixes_prefill, bytes_read = True, False, None

    def __init__(self, name):
        self.capacity, self.direct = runner(name).capacity, Counter()

    def forward(self, batch, want):
        self.direct[want] += 1

    def body(self, batch, want):
        return Output(batch.tokens)

    def finish(self, held, batch, want):
        return Output(held.logits[..., None])


class Dice(Referee):
    """Accepts each draft four times in five."""

    chance = np.random.default_rng(0)

    def score_draft(self, logits, drafts, slot, live):
        pass

    draw_draft = staticmethod(lambda drafts, slot, live: None)

    def verdict(self, logits, hidden, drafts, counts):
        (rows, slots), k = drafts.shape, counts.numpy()[:, None] - 1
        accepted = np.minimum(k, self.chance.geometric(0.2, (rows, 1)) - 1)
        tokens = np.where(
            np.arange(slots) <= accepted, self.chance.integers(4, size=(rows, slots)), -1
        )
        rest = np.zeros((rows, (len(BY_SLOT) - 1) * slots + 1))
        return torch.from_numpy(np.hstack([tokens, rest, k]))


def test_ten_thousand_rounds_of_mixed_traffic_capture_nothing_and_miss_no_graph(
    ledger, monkeypatch
):
    captures, sizes = [], set()

    def capture(work):
        captures.append(work)
        return lambda: sizes.add(work) or work()

    monkeypatch.setattr(job, "capture_on", lambda device: capture)
    draft, target = Shaped("qwen3-0.6b"), Shaped("qwen3-8b")
    vocabulary = Vocabulary(VOCAB, frozenset(), {}, lambda ids: "")
    models = JOB.graphed(target, Want.ALL), JOB.graphed(draft, Want.LAST)
    engine = Engine(
        Pair(*models, vocabulary, harmless, referee=Dice),
        *tiny.split_options({"max_batch_size": 64}),
    )
    engine.overlaps = True
    at_start, chance, rounds = len(captures), random.Random(0), 0
    draft.forward = target.forward = lambda batch, want: target.direct.update([want])
    engine.adapt()
    sizes.clear()
    while rounds < 10_000:
        burst = chance.randint(8, 80) if chance.random() < 0.004 else chance.random() < 0.1
        for _ in range(burst or not engine.busy):
            prompt = [1, 2, 3] * chance.choice([1, 5, 30])
            submit(engine, prompt, **mixed_settings(chance, engine.terms, 48))
        engine.step()
        assert not engine.failures_in_a_row
        rounds += len(engine.batch_sizes)
        engine.batch_sizes.clear()
    assert len(captures) == at_start == 12 * (10 + 2)
    assert target.direct.keys() == {Want.NONE}
    assert len(sizes) > 60  # so the traffic was mixed


@pytest.mark.parametrize("changes", [{}, {"penalised": 1, "banned_until": 1, "reported": 1}])
def test_a_round_of_all_the_rules_has_at_most_sixty_verification_launches(ledger, changes):
    def launches(referee):
        logits, hidden = (zeros(32, 6, size, dtype=torch.bfloat16) for size in (VOCAB, 4096))
        steps = [zeros(32, 1, VOCAB, dtype=torch.bfloat16)] * 6
        brief = mixed_brief(32, 5, VOCAB, META, **changes)
        ledger.launches.clear()
        with ledger:
            play_round(referee(brief), steps, logits, hidden)
        return len(ledger.launches)

    assert 25 < launches(FusedReferee) <= 60 < launches(PlainReferee) / 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the interpreter's loads")
def test_a_round_of_all_the_rules_reads_the_logits_at_most_three_times(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    torch.manual_seed(0)
    rows = len(RULES)
    logits = torch.randn(rows, 6, VOCAB).half() * 3
    steps = (logits + torch.randn_like(logits) / 2).split(1, dim=1)
    reads, load = torch.zeros(logits.numel()), InterpreterBuilder.create_masked_load

    def counted(self, pointers, mask, *rest):
        at = (pointers.data.astype(np.int64) - logits.data_ptr()) // logits.element_size()
        at = at[np.broadcast_to(mask.data, at.shape) & (at >= 0) & (at < len(reads))]
        reads[at] += 1
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    brief, hidden = mixed_brief(rows, 5, VOCAB, logits.device, 8), torch.randn(rows, 6, 8)
    found = play_round(FusedReferee(brief, tile=1 << 16), steps, logits, hidden)
    assert torch.equal(found[:, :6], play_round(PlainReferee(brief), steps, logits, hidden)[:, :6])
    by_place = reads.view(rows * 6, VOCAB).mean(1)
    assert 1 <= by_place.min() <= by_place.max() <= 3
    assert by_place.mean() < 1.25


def test_memory_outside_weights_and_cache_is_within_its_reserve_and_under_6_gib(
    ledger, monkeypatch
):
    def capture(work):
        result = work()  # which a graph keeps alive
        return lambda: result

    monkeypatch.setattr(job, "capture_on", lambda device: capture)
    draft, target = runner("qwen3-0.6b"), runner("qwen3-8b", taps=(1,))
    with ledger:
        small, large = JOB.graphed(draft, Want.LAST), JOB.graphed(target, Want.ALL)
        held = sum(ledger.alive.values())
        graphs_bytes, ledger.peak = ledger.peak, held

        target.body(batch(1, 2048), Want.LAST)  # as large as a prefill
        brief = mixed_brief(64, 16, VOCAB, META, penalised=1, banned_until=1, top_k=0)
        steps = (small.forward(batch(64, 1), Want.LAST).logits for _ in range(17))
        play_round(FusedReferee(brief), steps, *large.forward(batch(64, 17), Want.ALL))
    assert 2 * GIB < ledger.peak - held < working_bytes(JOB)
    assert graphs_bytes + working_bytes(JOB) < 6 * GIB


@pytest.mark.parametrize(("name", "width"), [("qwen3-0.6b", 1), ("qwen3-8b", 1), ("qwen3-8b", 6)])
def test_attention_at_batch_one_and_8000_tokens_has_at_least_128_programs(ledger, name, width):
    runner(name).forward(batch(1, width, context=8000), Want.ALL)
    grids = [grid for kernel, grid in ledger.launches if kernel == "attend"]
    assert min(map(math.prod, grids)) >= 128


@pytest.mark.parametrize(
    ("kind", "rows", "expected"), [(FusedOps, 1, 9), (FoldedOps, 1, 6), (FoldedOps, 32, 5)]
)
def test_the_launches_of_a_draft_step(ledger, kind, rows, expected):
    model, step = runner("qwen3-0.6b", kind, layers=28), batch(rows, 1)
    with ledger:
        model.forward(step, Want.LAST)
    assert 28 * expected < len(ledger.launches) <= 28 * expected + 4


def test_a_round_reads_nothing_back_to_the_host(ledger, monkeypatch):
    """Tensors on the meta device have no values, so anything that asks for one raises."""
    monkeypatch.setattr(job, "capture_on", lambda device: lambda work: work)
    small = LoadJob(JOB.draft, JOB.target, ModelOptions(max_batch_size=8), most_drafts=5)
    models = (
        small.graphed(runner("qwen3-8b", taps=(1,)), Want.ALL),
        small.graphed(runner("qwen3-0.6b"), Want.LAST),
    )
    scorer = mixed_brief(1, 1, VOCAB, META).house.pivot_scorer
    vocabulary = Vocabulary(VOCAB, frozenset({2}), {}, lambda ids: "")
    engine = Engine(
        Pair(*models, vocabulary, scorer, referee=FusedReferee), *tiny.split_options({})
    )
    read = []
    monkeypatch.setattr(Launched, "outcomes", lambda self: read.append(self.packed.shape) or 1 / 0)
    for name, drafter in zip(RULES, ["lookup", *["model"] * len(RULES)], strict=False):
        settings = {"top_p": 0.9, "presence_penalty": 1, "min_tokens": 4, "return_log_probs": True}
        submit(engine, [5], verifier=name, drafter=drafter, **settings)
    engine.step()
    assert read == [(len(RULES), len(BY_SLOT) * 6 + 2)]
