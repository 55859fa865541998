"""Launching a round before the last is read changes no result."""

import random

import numpy as np
import pytest

from draftgate.engine.pipeline import Pipeline
from draftgate.text.dialects import DIALECTS
from draftgate.text.events import joined
from tests.engine.test_tiny_models import mixed
from tests.support import reference, tiny
from tests.support.script import VERIFIERS, Script, drain, scripted, submit

WORDS = [
    *("a", " b", "c", "\n", "St", "op", "<", "tool_call>", "<tool_call>", "</tool_call>"),
    *('{"name": "f", ', '"arguments": {}}', "<think>", "</think>", "{", "<end>"),
]
END = len(WORDS) - 1
OFTEN = np.array([3] * 4 + [0] * (len(WORDS) - 5) + [0.5])


def target_logits(context):
    return OFTEN + np.random.default_rng([len(context), *context[-2:]]).normal(0, 1.2, len(WORDS))


def draft_logits(context):
    return target_logits(context) + np.random.default_rng(context[-2:]).normal(0, 0.5, len(WORDS))


def random_request(chance):
    settings = reference.random_rule(chance, chance.choice(VERIFIERS)) | {
        "seed": chance.getrandbits(32),
        "max_tokens": chance.randint(1, 40),
        "num_draft_tokens": chance.randint(0, 6),
        "temperature": chance.choice([0, 1, 1.5]),
        "strict_tokens": chance.randint(0, 3),
        "strict_count": chance.choice(["tokens", "decisions"]),
        "stream": True,
        "return_events": True,
        "has_tools": True,
    }
    options = [
        {"stop_words": ["Stop", "c\nc"]},
        {"rearm_on": ["a b"]},
        {"ignore_eos": True},
        {"min_tokens": 1},
        {"frequency_penalty": 0.3},
        {"logit_bias": {2: 1.0}},
        {"return_log_probs": True, "top_logprobs": chance.choice([None, 2])},
    ]
    for option in options:
        settings |= option if chance.random() < 0.25 else {}
    return chance.choices(range(4), k=chance.randint(1, 9)), settings


def serve(requests, ahead, cancel_after=None, pages=512, **options):
    """Everything that each client was told, but for the time that masks took."""
    models = (Script(each, pages=pages, context=64) for each in (draft_logits, target_logits))
    engine = scripted(*models, WORDS, eos=[END], **{"prefix_reuse": False} | options)
    engine.runs_ahead = ahead
    answers = [submit(engine, prompt, **settings) for prompt, settings in requests]
    while cancel_after and engine.busy:
        engine.step()
        for answer in answers:
            if len(answer) == cancel_after:
                answer.generation.cancel()
    drain(engine)
    for answer in answers:
        answer.summary.receipt.pop("mask_seconds", None)
        for update in answer:
            update.events = joined(update.events)
    return answers


@pytest.fixture
def redone(monkeypatch):
    """The requests that lost their part in a round in flight, and went on."""
    found, commit = [], Pipeline.commit

    def spy(pipeline):
        later = [*pipeline._rounds[1].wanted] if len(pipeline) > 1 else []
        generations = commit(pipeline)
        going_on = (each for each in generations if each.sequence in later and not each.ended)
        found.extend(each for each in going_on if not each.sequence.pending_tokens)
        return generations

    monkeypatch.setattr(Pipeline, "commit", spy)
    return found


@pytest.mark.parametrize("dialect", ["hermes", "llama3"])
@pytest.mark.parametrize("seed", range(3))
def test_through_stops_markers_and_calls(seed, dialect, redone):
    chance, options = random.Random(seed), {"dialect": DIALECTS[dialect], "max_batch_size": 7}
    requests = [random_request(chance) for _ in range(20)]
    answers = serve(requests, ahead=True, **options)
    assert answers == serve(requests, ahead=False, **options)
    assert len(redone) > 10
    assert {each.summary.finish_reason for each in answers} == {"stop", "length"}
    assert any("relaxed" in each.origins for each in answers)


@pytest.mark.parametrize(
    "waits",
    [
        {"drafter": "lookup"},
        {"drafter": "auto"},
        {"bad_words": ["c"]},
        {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(a|c| b){3,12}"},
    ],
    ids=str,
)
def test_beside_requests_whose_rounds_wait(waits, redone):
    chance = random.Random(0)
    requests = [random_request(chance) for _ in range(12)]
    for _, settings in requests[::6]:
        settings |= waits | {"max_tokens": 12, "num_draft_tokens": 3, "has_tools": False}
    assert serve(requests, True, max_batch_size=4) == serve(requests, False, max_batch_size=4)
    assert redone


def test_with_shared_prefixes_only_the_count_of_cached_tokens_may_differ():
    chance = random.Random(0)
    requests = [([1] * 9 + prompt, each) for prompt, each in map(random_request, [chance] * 12)]
    both = [serve(requests, ahead, prefix_reuse=True, max_batch_size=3) for ahead in (True, False)]
    cached = [answer.summary.receipt.pop("cached_tokens") for each in both for answer in each]
    assert both[0] == both[1]
    assert max(cached) >= 8


def test_through_cancels():
    chance = random.Random(0)
    requests = [random_request(chance) for _ in range(12)]
    answers = serve(requests, True, cancel_after=3)
    assert answers == serve(requests, False, cancel_after=3)
    assert sum(each.summary.finish_reason == "cancelled" for each in answers) > 3


@pytest.mark.parametrize("seed", range(3))
def test_through_preemptions(seed):
    chance = random.Random(seed)
    requests = [random_request(chance) for _ in range(12)]
    answers = serve(requests, True, pages=20)
    assert answers == serve(requests, False, pages=20)
    assert sum(each.summary.receipt["preemptions"] for each in answers) > 2


@pytest.mark.parametrize("options", [{}, {"eager": True}, {"runner": "transformers"}], ids=str)
def test_over_real_caches(draft, target, head, options):
    def run(ahead):
        engine = tiny.engine(draft, target, pivot_head=head, max_batch_size=5, **options)
        engine.runs_ahead = ahead
        rearming = {"rearm_on": [" w1"], "strict_count": "tokens"}
        sent = [submit(engine, tiny.prompt(3 + 3 * n, n), **mixed(n) | rearming) for n in range(8)]
        drain(engine)
        return sent

    assert run(ahead=True) == run(ahead=False)
