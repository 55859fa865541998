"""Every path that the real engine can take, with its probability, against the target's own.

The engine's two random choices are replaced by a walk over all their outcomes, so nothing is sampled.
"""

import math
import zlib
from collections import Counter
from itertools import product

import pytest
import torch

from draftgate.drafters import model
from draftgate.engine.pacer import Pacer
from draftgate.verify import sampling, verdict
from tests.support.script import ask, scripted

SIZE, LENGTH, PROMPT = 2, 4, [0, 1, 1, 0]


def logits_of(seed):
    def logits(context):
        generator = torch.Generator().manual_seed(zlib.crc32(bytes([seed, *context])))
        return torch.randn(SIZE, generator=generator) * 1.5

    return logits


DRAFT, TARGET = logits_of(1), logits_of(2)


class Walk:
    """Depth first: each run repeats the last one's choices, and changes the latest that it can."""

    def __init__(self):
        self.path, self.depth, self.chance = [], 0, 1.0  # each step is the outcomes still open

    def choose(self, weights):
        if self.depth == len(self.path):
            self.path.append([index for index, weight in enumerate(weights) if weight > 1e-9])
        chosen = self.path[self.depth][0]
        self.depth, self.chance = self.depth + 1, self.chance * weights[chosen] / sum(weights)
        return chosen

    def draw(self, weights, uniforms):
        """The verdict draws from the rule's source and the lossless one, with one number."""
        return torch.full(weights.shape[:-1], self.choose(weights[0, 0].tolist()))

    def toss(self, chances, uniforms):
        stands = torch.zeros_like(chances, dtype=torch.bool)
        for slot, chance in enumerate(chances[0].tolist()):
            if not self.choose([1 - chance, chance]):
                break
            stands[0, slot] = True
        return stands

    def __iter__(self):
        while True:
            self.depth, self.chance = 0, 1.0
            yield
            while self.path and len(self.path[-1]) == 1:
                self.path.pop()
            if not self.path:
                return
            self.path[-1].pop(0)


@pytest.fixture
def enumerate_answers(monkeypatch):
    walk = Walk()
    for module, name in ((sampling, "draw"), (verdict, "draw"), (verdict, "toss")):
        monkeypatch.setattr(module, name, getattr(walk, name))

    def run(temperature, **settings):
        """The distance from the target's distribution, and each path's receipt."""
        engine, found, receipts = scripted(DRAFT, TARGET), Counter(), []
        for _ in walk:
            answer = ask(engine, PROMPT, max_tokens=LENGTH, temperature=temperature, **settings)
            found[tuple(answer.ids)] += walk.chance
            receipts.append(answer.summary.receipt)
        assert found.total() == pytest.approx(1)
        answers = product(range(SIZE), repeat=LENGTH)
        return sum(abs(found[each] - chance_of(each, temperature)) for each in answers), receipts

    return run


def chance_of(answer, temperature):
    steps = (TARGET([*PROMPT, *answer[:at]]).double() for at in range(len(answer)))
    probs = ((each / max(temperature, 1e-9)).softmax(0) for each in steps)
    return math.prod(float(each[token]) for each, token in zip(probs, answer, strict=True))


@pytest.fixture
def stopping_early(monkeypatch):
    """What the pacer would set, held still so that every path meets the same engine."""
    assign = Pacer.assign

    def with_a_stake(self, batch):
        assign(self, batch)
        for sequence in batch:
            sequence.stakes = [0.55] * sequence.k

    monkeypatch.setattr(Pacer, "assign", with_a_stake)


TEMPERATURES = [0, 0.4, 1, 2.5]


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"verifier": "lossy", "epsilon": 1},
        {"verifier": "cascade", "threshold": 1},
        {"verifier": "bild"},
    ],
)
def test_look_up_is_exact_under_any_rule(enumerate_answers, temperature, rule):
    distance, receipts = enumerate_answers(temperature, drafter="lookup", strict_tokens=0, **rule)
    assert distance < 1e-5
    assert all(each["drafted_by"].keys() == {"lookup"} for each in receipts)


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_stopping_early_is_exact(enumerate_answers, stopping_early, temperature):
    distance, receipts = enumerate_answers(temperature, num_draft_tokens=3)
    assert distance < 1e-5
    drafted = [each["by_position"]["model"]["drafted"] for each in receipts]
    assert not temperature or any(len(each) < 3 or each[0] > each[1] for each in drafted)


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_switching_drafters_is_exact(enumerate_answers, stopping_early, monkeypatch, temperature):
    monkeypatch.setattr(model, "_USUAL_RISK", 0.55)  # so that look-up wins from a match of 2 or 3
    distance, receipts = enumerate_answers(temperature, drafter="auto", num_draft_tokens=2)
    assert distance < 1e-5
    assert not temperature or any(len(each["drafted_by"]) == 2 for each in receipts)


def test_dropping_a_draft_for_its_own_token_would_be_seen(enumerate_answers, monkeypatch):
    propose = model.DraftModel.propose

    def dropping_ones(self, *arguments):
        proposal = propose(self, *arguments)
        return proposal._replace(counts=proposal.counts * (proposal.tokens[:, 0] == 0))

    monkeypatch.setattr(model.DraftModel, "propose", dropping_ones)
    monkeypatch.setattr(model.DraftModel, "commit", lambda *arguments: None)
    assert enumerate_answers(1, num_draft_tokens=1)[0] > 0.02
