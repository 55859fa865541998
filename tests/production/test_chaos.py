"""Random arrivals, cancels and bad settings, on real decoders with a starved cache."""

import random

import pytest

from draftgate.base.errors import RequestError
from tests.support import tiny
from tests.support.script import VERIFIERS, ask, drain, submit

BAD = [{"top_p": 2}, {"max_tokens": 99}, {"verifier": "none"}, {"sigma": "x"}, {"stop_words": 3}]


@pytest.mark.parametrize("seed", range(4))
def test_every_request_ends_once_as_it_would_alone_and_every_page_comes_back(
    draft, target, head, seed
):
    generator = random.Random(seed)
    engine = tiny.engine(
        draft,
        target,
        pivot_head=head,
        kv_cache_tokens=96,
        max_batch_size=5,
        max_queue=6,
        prefill_tokens=11,
    )
    sent, refused = [], 0
    for _ in range(90):
        for _ in range(generator.choice([0, 0, 1, 2])):
            prompt = tiny.prompt(generator.choice([1, 17, 33])) + tiny.prompt(
                generator.randrange(5), generator.randrange(99)
            )
            settings = {
                "verifier": generator.choice(VERIFIERS),
                "num_draft_tokens": generator.randrange(7),
                "temperature": generator.choice([0, 1]),
                "max_tokens": generator.randint(1, 24),
                "strict_tokens": generator.randrange(3),
                "stream": generator.random() < 0.5,
                "seed": generator.getrandbits(32),
            } | (generator.choice(BAD) if generator.random() < 0.15 else {})
            try:
                sent.append((prompt, settings, submit(engine, prompt, **settings)))
            except RequestError:
                refused += 1
        if sent and generator.random() < 0.2:
            generator.choice(sent[-8:])[2].generation.cancel()
        engine.step()
    drain(engine)

    alone = tiny.engine(draft, target, pivot_head=head, prefix_reuse=False)
    for prompt, settings, answer in sent:
        expected = ask(alone, prompt, **settings)
        if answer.summary.finish_reason == "cancelled":
            assert answer.ids == expected.ids[: len(answer.ids)]
        else:
            assert (answer.ids, answer.text) == (expected.ids, expected.text)
    summaries = [answer.summary for _, _, answer in sent]
    assert refused
    assert any(each.receipt["preemptions"] for each in summaries)
    assert any(each.finish_reason == "cancelled" for each in summaries)
