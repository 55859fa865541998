"""`bounded`'s limit, from every path that the real engine can take."""

import math
from collections import Counter

import pytest

from draftgate.round.state import RequestStates
from draftgate.scheduling.scheduler import Scheduler
from draftgate.verify.metadata import SamplingParams
from tests.support import reference
from tests.support.script import ask, scripted
from tests.support.walk import Walk, logits_of

PROMPT = [0, 1, 1, 0]


@pytest.fixture
def ratios(monkeypatch):
    walk = Walk().install(monkeypatch)

    def run(size=2, length=4, words=None, seed=1, ahead=False, **settings):
        """Each answer's log ratio to the target's, and each path's chance and receipt."""
        draft, target = logits_of(seed, size), logits_of(seed + 1, size)
        engine, found, paths = scripted(draft, target, words), Counter(), []
        usual = {"verifier": "bounded", "strict_tokens": 0, "num_draft_tokens": 2, "temperature": 1}
        settings = usual | {"budget": 0.3} | settings
        engine.runs_ahead = ahead
        for _ in walk:
            answer = ask(engine, PROMPT, max_tokens=length, **settings)
            found[tuple(answer.ids)] += walk.chance
            paths.append((walk.chance, answer.summary.receipt))
        assert found.total() == pytest.approx(1)

        def alone(ids):
            before = (list(ids[:at]) for at in range(length))
            views = (
                reference.view(target(PROMPT + each), settings, PROMPT, each) for each in before
            )
            return math.prod(view.sampling[token] for view, token in zip(views, ids, strict=True))

        return [math.log(chance / alone(ids)) for ids, chance in found.items()], paths

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ahead": True, "num_draft_tokens": 1, "rearm_on": ["1 0"]},
        {"seed": 5, "budget": 0.5, "max_lift": 1.3},
        {"seed": 3, "num_draft_tokens": 3, "max_lift": 100},
        {"seed": 7, "repetition_penalty": 1.4, "frequency_penalty": 0.3, "temperature": 1.5},
        {"size": 3, "length": 3, "top_p": 0.85},
        {"drafter": "lookup", "seed": 3},
        {"strict_tokens": 1, "rearm_on": "1 ", "budget": 0.1, "seed": 3, "length": 3},
    ],
    ids=str,
)
def test_no_answer_is_likelier_than_the_budget_allows_and_one_is_just_that_likely(ratios, settings):
    found, paths = ratios(**settings)
    budget = settings.get("budget", 0.3)
    assert max(found) == pytest.approx(budget, rel=1e-3)
    assert max(found) <= budget + 1e-5
    assert max(receipt["budget_spent"] for _, receipt in paths) <= budget + 1e-5


@pytest.mark.parametrize(
    "settings",
    [{}, {"pace": 0.3}, {"schedule": "linear", "strict_tokens": 3}, {"words": ["a", "b<"]}],
    ids=str,
)
def test_the_ledger_is_exactly_the_log_of_a_paths_chance_over_the_targets(ratios, settings):
    found, paths = ratios(**{"budget": 0.2, "max_lift": 1.1, "temperature": 2} | settings)
    undone = sum(chance * math.exp(-receipt["budget_spent"]) for chance, receipt in paths)
    assert undone == pytest.approx(1, abs=1e-4)
    assert min(found) < -0.01
    assert 0.01 < max(found) <= 0.2 + 1e-5


def test_the_ledger_survives_a_preemption(ratios, monkeypatch):
    reserve = Scheduler._reserve

    def failing_once(self, sequence):
        return (len(sequence.tokens) == len(PROMPT) or sequence.preemptions > 0) and reserve(
            self, sequence
        )

    monkeypatch.setattr(Scheduler, "_reserve", failing_once)
    found, paths = ratios()
    assert all(receipt["preemptions"] == 1 for _, receipt in paths)
    assert max(found) == pytest.approx(0.3, abs=1e-4)


@pytest.mark.parametrize("settings", [{"budget": 0}, {"max_lift": 1}, {"temperature": 0}], ids=str)
def test_with_nothing_to_spend_or_when_greedy_it_is_lossless(ratios, settings):
    found, paths = ratios(**settings)
    assert max(map(abs, found)) < 1e-5
    assert max(abs(receipt["budget_spent"]) for _, receipt in paths) < 1e-5


def test_a_ledger_that_forgot_between_rounds_would_be_seen(ratios, monkeypatch):
    scatter = RequestStates.scatter

    def forgetting(states, batch):
        SamplingParams(*batch.params.unbind(1)).spent.zero_()
        scatter(states, batch)

    monkeypatch.setattr(RequestStates, "scatter", forgetting)
    assert max(ratios()[0]) > 0.35
