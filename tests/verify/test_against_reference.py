"""The batched engine against the plain reference, token for token, on random settings."""

import random

import numpy as np
import pytest
import torch

from tests.support import reference
from tests.support.script import VERIFIERS, Script, drain, scripted, submit
from tests.support.tiny import COUNTS_TOKENS

VOCAB, EOS = 7, (6,)


def target_logits(context):
    logits = np.random.default_rng([len(context), *context[-3:]]).normal(1, 1.3, VOCAB)
    logits[context[-1]] += 5 * (len(context) % 4 == 0)  # so that some positions are no decision
    logits[EOS[0]] -= 2
    return logits


def draft_logits(context):
    return target_logits(context) + np.random.default_rng([9, *context[-2:]]).normal(0, 0.8, VOCAB)


def hidden(context):
    return [(context[-1] * 3 + len(context)) % 5 - 2.0]


def scorer(states, scalars):
    return torch.sigmoid(states[..., 0] + scalars[..., 0] - 4 * scalars[..., 1])


def pivot(context, q):
    return 1 / (1 + np.exp(4 * q.raw[context[-1]] - hidden(context)[0] - reference.entropy(q.raw)))


def random_settings(generator, name, floor, may_sample):
    settings = reference.random_rule(generator, name) | {
        "seed": generator.getrandbits(64),
        "max_tokens": generator.randint(8, 20),
        "num_draft_tokens": generator.randint(0, 6),
        "temperature": generator.choice([0, 0.5, 1, 1.7]) if may_sample else 0,
        "schedule": generator.choice(["step", "linear", "power"]),
        "strict_tokens": floor + generator.randint(0, 4),
        "strict_count": "tokens",
    }
    if settings["schedule"] == "power":
        settings["gamma"] = generator.uniform(1, 3)
    extras = {
        "strict_count": "decisions",
        "top_k": generator.randint(1, 9),
        "top_p": generator.uniform(0.3, 1),
        "min_tokens": generator.randint(1, 8),
        "repetition_penalty": generator.uniform(0.8, 1.6),
        "presence_penalty": generator.uniform(-0.5, 1),
        "frequency_penalty": generator.uniform(-0.2, 0.5),
    }
    return settings | {name: value for name, value in extras.items() if generator.random() < 0.3}


@pytest.mark.parametrize("seed", range(12))
def test_a_mixed_batch_under_memory_pressure_equals_the_reference(seed):
    origins = compare(random.Random(seed), seed, copies=4)
    assert origins == {"accepted", "relaxed", "recovered", "bonus"}


def compare(generator, seed, copies, **how):
    floor = generator.choice([0, 0, 2])
    engine = scripted(
        Script(draft_logits, pages=40, context=40),
        Script(target_logits, hidden, pages=30, context=40),
        eos=EOS,
        scorer=scorer,
        min_strict_tokens=floor,
        policy=COUNTS_TOKENS,
        max_batch_size=12,
        prefill_tokens=generator.randint(3, 40),
        **how,
    )
    requests = []
    for name in VERIFIERS * copies:
        prompt = [*(n % 6 for n in range(generator.randint(0, 9))), generator.randrange(6)]
        settings = random_settings(generator, name, floor, may_sample=seed % 4 > 0)
        requests.append((prompt, settings, submit(engine, prompt, **settings)))
    drain(engine)

    for prompt, settings, answer in requests:
        expected = reference.generate(
            draft_logits, target_logits, prompt, settings, EOS, floor, pivot
        )
        assert (answer.ids, answer.origins) == expected, settings
        assert answer.summary.receipt["relaxed_tokens"] == expected[1].count("relaxed")
    return {origin for _, _, answer in requests for origin in answer.origins}
