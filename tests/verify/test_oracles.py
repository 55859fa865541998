"""The papers' theorems, on a vocabulary small enough to enumerate."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

from draftgate.admission.settings import parse_settings
from draftgate.verify.block import Block
from draftgate.verify.sampling import LogitsProcessor
from draftgate.verify.schedule import EXPONENTS, leniency
from draftgate.verify.verdict import BatchRules, Uniforms, decide
from tests.support import reference
from tests.support.script import VERIFIERS, constant, drain, harmless, scripted, submit

VOCAB = 4
NEARLY_ONE = 1 - 1e-9


class Slot:
    """The real `decide` on one drafted slot, as a function of its random numbers."""

    def __init__(self, settings, target_logits, draft_logits, temperature, eta):
        self.rule, _ = parse_settings(settings)
        self.logits = target_logits, draft_logits
        self.temperature, self.eta = temperature, eta

    def __call__(self, x, u, coin, pick):
        """Whether x stood, and the first token."""

        def scores(logits):
            greedy = torch.tensor([[False]]) if self.temperature else None
            sampler = LogitsProcessor(VOCAB, torch.tensor([[float(self.temperature)]]), greedy)
            return sampler.score(torch.tensor(logits).expand(1, 2, -1), torch.tensor([[x]]))

        block = Block(
            *(torch.tensor([[x, 0]]), torch.tensor([[1]]), *map(scores, self.logits)),
            leniency=torch.full((1, 2), self.eta),
            openers=torch.zeros(VOCAB, dtype=torch.bool),
            spent=torch.zeros(1, 1),
            pivot_scorer=harmless,
        )
        numbers = torch.tensor([[*self.rule.rule_params(), 0.0]])
        verifiers = BatchRules({type(self.rule): 0}, torch.tensor([[0]]), numbers)
        chance = Uniforms(
            *(torch.full((1, 2), each, dtype=torch.float64) for each in (u, coin, pick))
        )
        first, second = decide(block, verifiers, chance).tokens[0].tolist()
        return second >= 0, first

    def distribution(self, draft_probs):
        """The output is a step function of each number, so finding the steps integrates it."""
        out = np.zeros(VOCAB)
        recovery = None
        for x in np.flatnonzero(draft_probs).tolist():
            alpha = edge(lambda u, x=x: self(x, u, 0, 0)[0])
            out[x] += draft_probs[x] * alpha
            if alpha < 1:
                recovery = self.recovery(x) if recovery is None else recovery
                out += draft_probs[x] * (1 - alpha) * recovery
        return out

    def recovery(self, x):
        def component(coin):
            ends = [
                edge(lambda pick, token=token: self(x, NEARLY_ONE, coin, pick)[1] <= token)
                for token in range(VOCAB - 1)
            ]
            return np.diff([0, *ends, 1])

        # Just either side of eta, so a coin with any other bias gives one component twice.
        below, above = max(0, self.eta - 1e-5), min(NEARLY_ONE, self.eta + 1e-5)
        return self.eta * component(below) + (1 - self.eta) * component(above)


def edge(holds):
    """Where a condition that holds on [0, edge) stops holding."""
    if holds(NEARLY_ONE) or not holds(0):
        return float(holds(0))
    low, high = 0.0, 1.0
    for _ in range(17):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return (low + high) / 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", VERIFIERS)
def test_one_slot_has_the_distribution_that_the_theorems_give(name, seed, monkeypatch):
    monkeypatch.setattr("draftgate.verify.verdict.draw", reference.draw_by_inversion)
    generator = random.Random(f"{name}{seed}")
    settings = reference.random_rule(generator, name) | ({"window": 0} if name == "fly" else {})
    temperature = [1, 0.6, 1.4, 0][seed]
    logits = [[generator.gauss(1, 1) for _ in range(VOCAB)] for _ in range(2)]
    q, p = (reference.view(each, {"temperature": temperature}) for each in logits)
    drawable = np.flatnonzero(p.sampling)
    alpha, strict = np.zeros(VOCAB), np.zeros(VOCAB)
    for x in drawable:
        alpha[x], recovery = reference.rule(settings, q, p, x)
        strict[x], strict_recovery = reference.lossless(q, p, x)
    accepted, strictly_accepted = p.sampling @ alpha, p.sampling @ strict

    def measured(eta):
        return Slot(settings, *logits, temperature, eta).distribution(p.sampling)

    bare = measured(1.0)
    assert bare == pytest.approx(
        p.sampling * alpha + (1 - accepted) * recovery, abs=1e-4
    )  # Theorem 1
    assert measured(0.0) == pytest.approx(q.sampling, abs=1e-4)
    if name == "lossless":
        assert bare == pytest.approx(q.sampling, abs=1e-4)

    eta = generator.uniform(0.1, 0.9)
    corrected = measured(eta)
    cross = eta * (1 - eta) * (accepted - strictly_accepted)
    equation_51 = (1 - eta) * q.sampling + eta * bare + cross * (recovery - strict_recovery)
    assert corrected == pytest.approx(equation_51, abs=1e-4)
    bound = eta * reference.tv(bare, q.sampling) + abs(cross) * reference.tv(
        recovery, strict_recovery
    )
    assert reference.tv(corrected, q.sampling) <= bound + 1e-4  # Proposition 1


SAMPLED = [
    ([0.1, 0.2, 0.3, 0.4], {}, [0.1, 0.2, 0.3, 0.4], 0.6),
    ([0.1, 0.5, 0.3, 0.1], {"top_k": 2}, [0, 0.625, 0.375, 0], 3 / 7),
    ([0.1, 0.5, 0.3, 0.1], {"top_p": 0.7}, [0, 0.625, 0.375, 0], None),
]


@pytest.mark.parametrize("case", SAMPLED)
def test_lossless_sampling_gives_the_targets_distribution(case):
    sample_tokens(*case, samples=6000)


def sample_tokens(target_probs, cut, expected, acceptance, samples, **how):
    models = constant([0.4, 0.3, 0.2, 0.1]), constant(target_probs)
    engine, widening = scripted(*models, max_batch_size=200, **how), (6000 / samples) ** 0.5
    answers = [
        submit(engine, [0], temperature=1, num_draft_tokens=1, max_tokens=30, seed=seed, **cut)
        for seed in range(samples // 30)
    ]
    drain(engine)
    shares = np.bincount([token for each in answers for token in each.ids], minlength=4) / samples
    assert shares == pytest.approx(expected, abs=0.02 * widening)
    assert not shares[np.equal(expected, 0)].any()
    if acceptance:
        drafted = sum(each.summary.drafted for each in answers)
        assert sum(each.summary.accepted for each in answers) / drafted == pytest.approx(
            acceptance, abs=0.025 * widening
        )


def test_lossless_sequences_are_distributed_as_the_targets():
    sample_sequences(4000)


def sample_sequences(runs, **how):
    """Across slots and rounds, where a reused random number or a stale row would show."""
    target_rows = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.4, 0.4, 0.2]])
    draft_rows = target_rows[[1, 0, 2]][:, ::-1]
    draft, target = (
        lambda context, rows=rows: np.log(rows[context[-1]]) for rows in (draft_rows, target_rows)
    )
    engine = scripted(draft, target, max_batch_size=200, max_queue=runs, **how)
    answers = [
        submit(engine, [0], temperature=1, num_draft_tokens=2, max_tokens=3, seed=seed)
        for seed in range(runs)
    ]
    drain(engine)
    counts = Counter(tuple(each.ids) for each in answers)
    chi_squared = 0
    for a, b, c in itertools.product(range(3), repeat=3):
        expected = runs * target_rows[0, a] * target_rows[a, b] * target_rows[b, c]
        chi_squared += (counts[a, b, c] - expected) ** 2 / expected
    assert chi_squared < 54  # the 99.9th percentile, at 26 degrees of freedom


@pytest.mark.parametrize(
    ("exponent", "length", "floor", "expected"),
    [
        (EXPONENTS["step"], 3, 0, [0, 0, 0, 1, 1]),
        (EXPONENTS["step"], 0, 0, [1, 1, 1, 1, 1]),
        (EXPONENTS["linear"], 3, 0, [0.25, 0.5, 0.75, 1, 1]),
        (EXPONENTS["linear"], 3, 2, [0, 0, 0.75, 1, 1]),
        (2, 3, 0, [1 / 16, 4 / 16, 9 / 16, 1, 1]),
        (2, 3, 3, [0, 0, 0, 1, 1]),
    ],
)
def test_schedules(exponent, length, floor, expected):
    position = torch.arange(1.0, 6.0)[None]
    eta = leniency(
        position, torch.tensor([[float(length)]]), torch.tensor([[float(exponent)]]), floor
    )
    assert eta[0].tolist() == pytest.approx(expected)
