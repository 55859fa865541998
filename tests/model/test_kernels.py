"""The fused kernels against plain torch: on the GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from draftgate.base.errors import SetupError
from draftgate.model.decoder import Decoder
from draftgate.model.folded import FoldedOps
from draftgate.model.fused import FusedOps
from draftgate.model.linear import Dense, plain_linear
from draftgate.model.ops import PAGE_SIZE, HeadNorms, Layout, PlainOps
from draftgate.model.stored import open_checkpoint
from draftgate.runners import torch_loader
from draftgate.runners.launch import Graphed
from tests.engine.test_tiny_models import mixed
from tests.support import tiny
from tests.support.script import drain, submit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
FUSED, FOLDED, PLAIN = FusedOps(1e-5), FoldedOps(1e-5), PlainOps(1e-5)


@pytest.fixture(params=DTYPES, ids=str)
def randn(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(DEVICE, request.param)


def assert_close(found, expected):
    tolerance = TOLERANCE[found.dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("size", [7, 576, 4096])
def test_add_norm(randn, size, add):
    residual, update, weight = randn(3, size), randn(3, size) if add else None, randn(size)
    other = residual.clone()
    assert_close(FUSED.add_norm(residual, update, weight), PLAIN.add_norm(other, update, weight))
    assert_close(residual, other)


@pytest.mark.parametrize("size", [5, 1536, 2049])
def test_gate(randn, size):
    gate_up = randn(3, 2 * size) * 3
    assert_close(FUSED.gate(gate_up), PLAIN.gate(gate_up))


@pytest.mark.parametrize(
    ("tokens", "size", "outputs", "biased"),
    [(1, 576, 48, False), (6, 2048, 16, False), (17, 70, 21, True), (33, 8, 4, False)],
    ids=["smollm2-135m", "llama-1b", "odd", "too-many-to-fold"],
)
def test_folded_products(randn, tokens, size, outputs, biased):
    def dense(rows, columns):
        return Dense(randn(rows, columns) / columns**0.5, randn(rows) if biased else None)

    residual, norm, by = randn(tokens, size) * 50, 1 + randn(size) / 4, dense(2 * outputs, size)
    for step in ("project", "expand"):
        assert_close(*(getattr(ops, step)(residual, None, norm, by) for ops in (FOLDED, PLAIN)))
    narrow, inputs, by = randn(tokens, outputs), randn(tokens, size), dense(outputs, size)
    expected = narrow + by(inputs)
    update = FOLDED.contract(narrow, inputs, by)
    assert (update is None) == (tokens <= 32)
    assert_close(narrow if update is None else narrow + update, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "normed"),
    [(9, 3, 64, False), (2, 2, 64, False), (4, 1, 128, True), (7, 1, 24, True)],
    ids=["smollm2-135m", "ungrouped", "qwen3-and-llama-group", "odd"],
)
@pytest.mark.parametrize(
    "rows",
    [[(0, 1), (15, 1), (16, 1), (130, 1)], [(13, 6), (40, 0), (62, 3)], [(5, 23)]],
    ids=["steps", "verify", "prefill"],
)
@pytest.mark.parametrize("ops", [FUSED, FOLDED], ids=["whole", "split"])
def test_attention_over_scattered_pages_with_nan_in_unused_cells(
    randn, ops, heads, kv_heads, size, normed, rows
):
    starts, counts = torch.tensor(rows, device=DEVICE).T.contiguous()
    pages = torch.randperm(9 * len(rows), device=DEVICE).view(len(rows), 9)
    cells = (pages[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=DEVICE)).flatten(1)
    cache = randn(2 * kv_heads, cells.numel(), size)
    for row, (start, _) in enumerate(rows):
        cache[:, cells[row, start:]] = torch.nan
    new = torch.cat([cells[row, start : start + count] for row, (start, count) in enumerate(rows)])
    angles = torch.randn(len(new), size // 2, device=DEVICE)
    rope = torch.stack([angles.cos(), angles.sin()], 1)
    layout = Layout(rope, new, counts.cumsum(0) - counts, starts, counts, pages, int(counts.max()))
    qkv = randn(len(new), heads + 2 * kv_heads, size)
    norms = HeadNorms(1 + randn(size) / 4, 1 + randn(size) / 4) if normed else None

    other_cache = cache.clone()
    expected = PlainOps(1e-5).attend(qkv.clone(), norms, other_cache, layout)
    assert not expected.isnan().any()
    assert_close(ops.attend(qkv, norms, cache, layout), expected)
    assert_close(cache, other_cache)


@pytest.mark.parametrize("kind", [FusedOps, FoldedOps])
def test_the_gpu_path_gives_the_plain_paths_tokens(draft, target, head, kind, monkeypatch):
    """Fused kernels, with padded rows and slots, out of a graph's fixed buffers."""

    def run(engine):
        answers = [
            submit(
                engine,
                tiny.prompt(13 + n),
                **mixed(n + 3) | {"max_tokens": 3, "num_draft_tokens": n % 3},
            )
            for n in range(3)
        ]
        drain(engine)
        return [answer.ids for answer in answers]

    expected = run(tiny.engine(draft, target, pivot_head=head))
    monkeypatch.setattr(torch_loader, "choose_ops", lambda *_: kind(1e-6))
    monkeypatch.setattr("draftgate.model.decoder.make_linear", plain_linear)  # as on a GPU
    engine = tiny.engine(draft, target, pivot_head=head, device=DEVICE.type, dtype="float32")
    if DEVICE.type == "cpu":
        engine.launcher = Graphed(DEVICE, capture=lambda work: work)
    assert run(engine) == expected


def test_kernels_that_disagree_with_plain_torch_do_not_serve(make_model, monkeypatch):
    decoder = Decoder.load(open_checkpoint(make_model(num_hidden_layers=1)), DEVICE, torch.float32)
    assert isinstance(torch_loader.choose_ops(decoder, fused=True), FusedOps)
    monkeypatch.setattr(
        FusedOps, "gate", lambda self, gate_up: gate_up.chunk(2, -1)[0].contiguous()
    )
    with pytest.raises(SetupError, match="--eager"):
        torch_loader.choose_ops(decoder, fused=True)


def test_the_check_at_load_reaches_the_split_attention(make_model, monkeypatch):
    decoder = Decoder.load(open_checkpoint(make_model(num_hidden_layers=1)), DEVICE, torch.float32)
    launch = FoldedOps._launch_attention

    def forgetting_a_part(self, qkv, cache, layout, out, splits):
        launch(self, qkv, cache, layout, out, splits)
        if splits > 1:
            out[:, 1] = out[:, 0]

    monkeypatch.setattr(FoldedOps, "_launch_attention", forgetting_a_part)
    with pytest.raises(SetupError, match="Leave out --experimental-kernels"):
        torch_loader.choose_ops(decoder, fused=True, folded=True)


def test_every_kernel_compiles_for_hopper():
    """The interpreter takes Python that the compiler does not. Compiling needs no GPU."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {
        "add_norm",
        "rotate_and_cache",
        "attend",
        "gate",
        "product",
        "merge",
    }
