import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from draftgate.round.randomness import as_int64, stream_key, uniforms
from draftgate.verify.race import draw
from draftgate.verify.sampling import Cutoffs, LogitsProcessor, Penalties
from tests.support.reference import draw_by_inversion


@pytest.mark.parametrize(
    ("top_k", "top_p", "candidates"),
    [(20, 0.95, 128), (20, 0.95, 1000), (0, 0.8, 1000), (300, 1.0, 1000)],
)
def test_the_sampling_view_equals_transformers(top_k, top_p, candidates):
    torch.manual_seed(0)
    logits, prompt = torch.randn(1, 1000) * 3, torch.randint(1000, (1, 200))
    expected = logits.clone()
    stages = [RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(0.7)]
    for stage in [*stages, TopKLogitsWarper(top_k or 1000), TopPLogitsWarper(top_p)]:
        expected = stage(prompt, expected)

    def column(value):
        return torch.tensor([[value]])

    seen = torch.zeros(1, 1, 1000, dtype=torch.bool).scatter(2, prompt[None], True)
    penalties = Penalties(seen, torch.zeros(1, 1, 1000), column(1.3), column(0.0), column(0.0))
    cutoffs = (Cutoffs([0], column(top_k), column(top_p), column(0.0), candidates),)
    sampler = LogitsProcessor(1000, column(0.7), column(False), cutoffs, penalties)
    probs = sampler.score(logits[None], prompt[:, :0]).probs
    torch.testing.assert_close(probs[0], expected.softmax(-1))


def test_a_draw_has_the_weights_distribution_and_never_picks_a_zero():
    torch.manual_seed(0)
    weights = (0.2 + torch.rand(300) ** 4) * (torch.rand(300) < 0.3)
    points = torch.rand(40_000, dtype=torch.float64)
    points[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    counts = draw(weights.expand(len(points), -1), points).bincount(minlength=300)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0].double()
    assert chisquare(counts[weights > 0], expected * len(points) / expected.sum()).pvalue > 0.001


def test_rounding_in_the_logits_changes_far_fewer_draws_than_under_inversion():
    torch.manual_seed(0)
    logits, points = torch.randn(8000) * 1.5, torch.rand(2000, dtype=torch.float64)
    both = [(logits + noise * torch.randn(8000)).softmax(0).expand(2000, -1) for noise in (0, 1e-3)]
    changed = [
        (by(both[0], points) != by(both[1], points)).sum() for by in (draw, draw_by_inversion)
    ]
    assert changed[0] <= 4 < 40 < changed[1]


def test_random_numbers_are_uniform_and_unrelated_across_seeds_rounds_slots_and_purposes():
    keys = torch.tensor([as_int64(stream_key(seed)) for seed in range(4000)])
    numbers = np.hstack([uniforms(keys, keys * 0 + n, 3).reshape(4000, -1) for n in (0, 1)])
    assert numbers.min() >= 0
    assert numbers.max() < 1
    assert np.histogram(numbers, 10, (0, 1))[0] / numbers.size == pytest.approx(
        [0.1] * 10, abs=0.004
    )
    with_next_seed = np.hstack([numbers[:-1], numbers[1:]])
    assert np.abs(np.corrcoef(with_next_seed.T) - np.eye(48)).max() < 0.07
