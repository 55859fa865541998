"""Every path that the real engine can take, with its probability, against the target's own.

The engine's two random choices are replaced by a walk over all their outcomes, so nothing is sampled.
"""

import math
from collections import Counter
from itertools import product

import pytest

from draftgate.drafters import model
from draftgate.scheduling.pacer import Pacer
from tests.support.script import ask, scripted
from tests.support.walk import Walk, logits_of

SIZE, LENGTH, PROMPT = 2, 4, [0, 1, 1, 0]


DRAFT, TARGET = logits_of(1, SIZE), logits_of(2, SIZE)


@pytest.fixture(params=[False, True], ids=["in step", "ahead"])
def enumerate_answers(monkeypatch, request):
    walk = Walk().install(monkeypatch)

    def run(temperature, **settings):
        """The distance from the target's distribution, and each path's receipt."""
        engine, found, receipts = scripted(DRAFT, TARGET), Counter(), []
        engine.runs_ahead = request.param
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

    def with_a_stake(self, batch, stalled):
        assigned = assign(self, batch, stalled)
        for sequence in batch:
            sequence.break_even = [0.55] * sequence.k
        return assigned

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
def test_look_up_is_exact_under_any_rule_with_no_ledger(enumerate_answers, temperature, rule):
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
    monkeypatch.setattr(
        model, "_USUAL_REJECTION_PROB", 0.55
    )  # so that look-up wins from a match of 2 or 3
    distance, receipts = enumerate_answers(temperature, drafter="auto", num_draft_tokens=2)
    assert distance < 1e-5
    assert not temperature or any(len(each["drafted_by"]) == 2 for each in receipts)


def test_dropping_a_round_for_the_marker_before_it_is_exact(enumerate_answers):
    distance, receipts = enumerate_answers(1, num_draft_tokens=1, rearm_on=["1 0"])
    assert distance < 1e-5
    assert len({each["rounds"] for each in receipts}) > 1


def test_dropping_a_draft_for_its_own_token_would_be_seen(enumerate_answers, monkeypatch):
    propose = model.DraftModel.propose

    def dropping_ones(self, *arguments):
        proposal = propose(self, *arguments)
        return proposal._replace(counts=proposal.counts * (proposal.tokens[:, 0] == 0))

    monkeypatch.setattr(model.DraftModel, "propose", dropping_ones)
    monkeypatch.setattr(model.DraftModel, "commit", lambda *arguments: None)
    assert enumerate_answers(1, num_draft_tokens=1)[0] > 0.02
