"""Real weights, against transformers' greedy decoding."""

import pytest
import torch

from draftgate.model.stored import open_checkpoint
from draftgate.text.prompts import PromptEncoder
from tests.support import tiny
from tests.support.script import ask, drain, submit

pytestmark = pytest.mark.hub
QUESTIONS = [
    "What is 17 + 26? Explain.",
    "Reply with the single word yes.",
    "Name three rivers 🌊 of Europe.",
]


@pytest.fixture(scope="module")
def engine(smol):
    return tiny.engine(*smol, kv_cache_tokens=2048)


@pytest.fixture(scope="module")
def expected(smol):
    """Each prompt, transformers' ids, and the gap between its two best logits at each."""
    model = tiny.reference_model(smol[1])
    encoder = PromptEncoder(open_checkpoint(smol[1]).tokenizer, 1000)
    results = []
    for prompt in map(encoder.encode_question, QUESTIONS):
        ids = torch.tensor([prompt])
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=16,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        gaps = [-float(logits[0].topk(2).values.diff()) for logits in output.logits]
        results.append((prompt, output.sequences[0, len(prompt) :].tolist(), gaps))
    return results


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("k", [0, 1, 2, 5])
def test_greedy_output_is_the_targets(engine, expected, k, batched):
    send = submit if batched else ask
    answers = [send(engine, prompt, num_draft_tokens=k, max_tokens=16) for prompt, _, _ in expected]
    drain(engine)
    for answer, (_, ids, gaps) in zip(answers, expected, strict=True):
        if answer.ids != ids:
            first = next(
                at for at, (a, b) in enumerate(zip(answer.ids, ids, strict=True)) if a != b
            )
            assert gaps[first] < 1e-4
        assert answer.text == engine.pair.vocabulary.decode(answer.ids)


def test_a_seed_repeats_from_a_batch_on_a_cold_cache_to_alone_on_a_warm_one(smol, expected):
    """On torch's own products, whose rounding depends on the shape of the batch."""
    engine = tiny.engine(*smol, kv_cache_tokens=4096, eager=True)
    requests = [
        (
            expected[seed % 3][0],
            {"temperature": 1, "seed": seed, "max_tokens": 6, "num_draft_tokens": 2},
        )
        for seed in range(12)
    ]
    batched = [submit(engine, prompt, **settings) for prompt, settings in requests]
    drain(engine)
    alone = [ask(engine, prompt, **settings).ids for prompt, settings in requests]
    assert [each.ids for each in batched] == alone
    assert len(set(map(tuple, alone))) > 5
