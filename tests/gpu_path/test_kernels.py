"""The fused kernels against plain torch: on the GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from draftgate.model.gpu.attention import SplitAttention
from draftgate.model.gpu.folded import FoldedOps
from draftgate.model.gpu.fused import FusedOps
from draftgate.model.linear import DenseLinear
from draftgate.model.ops import PAGE_SIZE, BatchLayout, HeadNorms, PlainOps
from tests.support.gpu_path import DEVICE

TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
FUSED, FOLDED = (kind(1e-5, SplitAttention()) for kind in (FusedOps, FoldedOps))
PLAIN = PlainOps(1e-5)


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
        return DenseLinear(randn(rows, columns) / columns**0.5, randn(rows) if biased else None)

    residual, norm, by = randn(tokens, size) * 50, 1 + randn(size) / 4, dense(2 * outputs, size)
    for step in ("norm_linear", "norm_gated_linear"):
        assert_close(*(getattr(ops, step)(residual, None, norm, by) for ops in (FOLDED, PLAIN)))
    narrow, inputs, by = randn(tokens, outputs), randn(tokens, size), dense(outputs, size)
    expected = narrow + by(inputs)
    update = FOLDED.residual_linear(narrow, inputs, by)
    assert (update is None) == (tokens <= 32)
    assert_close(narrow if update is None else narrow + update, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "normed"),
    [(9, 3, 64, False), (2, 2, 64, False), (4, 1, 128, True), (7, 1, 24, True)],
    ids=["smollm2-135m", "ungrouped", "qwen3-and-llama-group", "odd"],
)
@pytest.mark.parametrize(
    "rows",
    [[(0, 1), (15, 1), (16, 1), (130, 1)], [(13, 6), (40, 0), (62, 3)], [(5, 23)], [(47, 33)]],
    ids=["steps", "verify", "short-prefill", "prefill"],
)
@pytest.mark.parametrize("programs", [1, 24], ids=["whole", "split"])
def test_attention_over_scattered_pages_with_nan_in_unused_cells(
    randn, programs, heads, kv_heads, size, normed, rows
):
    starts, counts = torch.tensor(rows, device=DEVICE).T.contiguous()
    pages = torch.randperm(9 * len(rows), device=DEVICE).view(len(rows), 9)
    cells = (pages[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=DEVICE)).flatten(1)
    cache = randn(2 * kv_heads, cells.numel(), size)
    for row, (start, _) in enumerate(rows):
        cache[:, cells[row, start:]] = torch.nan
    angles = torch.randn(9 * PAGE_SIZE, size // 2, device=DEVICE)
    dense = BatchLayout(
        torch.stack([angles.cos(), angles.sin()], 1), starts, counts, pages, int(counts.max())
    )
    qkv = randn(len(rows), dense.width, heads + 2 * kv_heads, size)
    norms = HeadNorms(1 + randn(size) / 4, 1 + randn(size) / 4) if normed else None

    other_cache = cache.clone()
    expected = PlainOps(1e-5).attend(qkv[dense.real], norms, other_cache, dense)
    assert not expected.isnan().any()
    padded = replace(dense, padded=True)
    found = SplitAttention(programs)(qkv.flatten(0, 1), norms, cache, padded, 1e-5)
    assert_close(found[dense.real.flatten()], expected)
    assert_close(cache, other_cache)
