"""The engine over real decoders with real caches."""

import dataclasses

import pytest
import torch

from draftgate.base.errors import SetupError
from draftgate.runners.protocol import Output, ReturnLogits
from tests.support import tiny
from tests.support.script import VERIFIERS, ask, drain, submit

PROMPT = tiny.prompt(9)
ENDLESS = {"end_id": -1}


@pytest.fixture
def twin(target):
    return tiny.engine(target, target)


def intercept(runner, change):
    """`change(forward, batch, want)` stands in for the runner's passes."""
    forward = runner.forward
    runner.forward = lambda batch, want: change(forward, batch, want)


@pytest.mark.parametrize("k", range(1, 7))
def test_a_model_accepts_all_of_its_own_drafts(twin, k):
    summary = ask(twin, PROMPT, num_draft_tokens=k, max_tokens=45, **ENDLESS).summary
    assert summary.accepted == summary.drafted > 20


def test_a_planted_off_by_one_in_the_draft_is_noticed(twin):
    def late(forward, batch, want):
        return forward(dataclasses.replace(batch, starts=(batch.starts - 1).clamp(min=0)), want)

    intercept(twin.pair.draft, late)
    assert ask(twin, PROMPT, max_tokens=45, **ENDLESS).summary.acceptance_rate < 0.9


@pytest.mark.parametrize("slot", range(4))
def test_after_a_rejection_both_caches_give_the_logits_of_a_fresh_pass(twin, target, slot):
    seen = {ReturnLogits.LAST: [], ReturnLogits.ALL: []}

    def spy(forward, batch, want):
        output = forward(batch, want)
        seen.get(want, []).append(output.logits[0, 0] if want in seen else None)
        wrong = want is ReturnLogits.LAST and len(seen[want]) == slot + 1
        return Output(-output.logits) if wrong else output

    intercept(twin.pair.draft, spy)
    intercept(twin.pair.target, spy)
    answer = ask(twin, PROMPT, num_draft_tokens=4, max_tokens=12, **ENDLESS)
    assert answer.origins[: slot + 1] == ["accepted"] * slot + ["recovered"]
    expected = tiny.reference_model(target)(torch.tensor([PROMPT + answer.ids[: slot + 1]])).logits[
        0, -1
    ]
    torch.testing.assert_close(seen[ReturnLogits.LAST][4], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(seen[ReturnLogits.ALL][1], expected, atol=1e-4, rtol=0)


def test_a_repetition_penalty_advances_inside_a_block(twin, target):
    settings = {"repetition_penalty": 1.5, "max_tokens": 40, **ENDLESS}
    answer = ask(twin, PROMPT, **settings)
    expected = tiny.reference_model(target).generate(
        torch.tensor([PROMPT]),
        repetition_penalty=1.5,
        max_new_tokens=40,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert (
        answer.ids
        == ask(twin, PROMPT, num_draft_tokens=0, **settings).ids
        == expected[0, 9:].tolist()
    )
    assert answer.summary.acceptance_rate == 1


@pytest.mark.parametrize("k", [1, 4, 8])
def test_max_tokens_is_exact(twin, k):
    for count in range(1, 12):
        assert len(ask(twin, PROMPT, num_draft_tokens=k, max_tokens=count, **ENDLESS).ids) == count


@pytest.mark.parametrize("verifier", ["lossless", "cascade"])
@pytest.mark.parametrize("length", range(58, 64))
def test_a_prompt_that_nearly_fills_the_context(twin, length, verifier):
    prompt = tiny.prompt(length)
    answer = ask(twin, prompt, verifier=verifier, **ENDLESS)
    assert len(answer.ids) == 64 - length
    assert answer.ids == ask(twin, prompt, num_draft_tokens=0, **ENDLESS).ids


def test_the_target_finishes_alone_past_the_drafts_context(make_model, target):
    engine = tiny.engine(make_model(max_position_embeddings=24), target)
    answer = ask(engine, PROMPT, max_tokens=40, drafter="model", **ENDLESS)
    assert answer.ids == ask(engine, PROMPT, max_tokens=40, num_draft_tokens=0, **ENDLESS).ids
    assert "accepted" in answer.origins[:15]
    assert set(answer.origins[15:]) == {"bonus"}


def test_log_probabilities_are_the_targets_raw_ones(draft, target):
    settings = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2, "verifier": "lossy"}
    answer = ask(
        tiny.engine(draft, target),
        PROMPT,
        return_log_probs=True,
        stream=True,
        seed=1,
        max_tokens=20,
        **settings,
    )
    logits = tiny.reference_model(target)(torch.tensor([PROMPT + answer.ids])).logits[0, 8:-1]
    expected = logits.log_softmax(-1)[range(len(logits)), answer.ids].tolist()
    assert [each for update in answer for each in update.log_probs] == pytest.approx(
        expected, abs=1e-4
    )
    assert answer[-1].cum_log_prob == pytest.approx(sum(expected), abs=1e-3)


def mixed(index):
    return {
        "verifier": VERIFIERS[index],
        "temperature": [0.9, 0, 1.2][index % 3],
        "top_p": [0.9, 1][index % 2],
        "frequency_penalty": 0.3 * (index == 2),
        "num_draft_tokens": 1 + index % 5,
        "strict_tokens": index % 3,
        "seed": index,
        "max_tokens": 30,
        **ENDLESS,
    }


@pytest.mark.parametrize("company", ["together", "joining late", "preempted"])
def test_each_verifier_in_a_batch_equals_its_solo_run(draft, target, head, company):
    prompts = [tiny.prompt(18) + tiny.prompt(index, index) for index in range(8)]
    alone = tiny.engine(draft, target, pivot_head=head, prefix_reuse=False)
    expected = [ask(alone, prompts[index], **mixed(index)).ids for index in range(8)]

    tokens = 160 if company == "preempted" else None
    engine = tiny.engine(draft, target, pivot_head=head, kv_cache_tokens=tokens, prefill_tokens=24)
    answers = []
    for index in range(8):
        answers.append(submit(engine, prompts[index], **mixed(index)))
        if company == "joining late":
            engine.step()
    drain(engine)
    assert [answer.ids for answer in answers] == expected
    assert any(each.summary.receipt["preemptions"] for each in answers) == (company == "preempted")


def test_unseeded_runs_all_differ(twin):
    runs = {
        tuple(ask(twin, PROMPT, temperature=1, max_tokens=20, **ENDLESS).ids) for _ in range(20)
    }
    assert len(runs) == 20


@pytest.mark.parametrize("rows", [(64, 72), (72, 64)])
def test_padded_heads_never_emit_a_padding_id(make_model, rows):
    engine = tiny.engine(*(make_model(vocab_size=each, tokens=60) for each in rows))
    settings = {"temperature": 50, "verifier": "lossy", "max_tokens": 50, **ENDLESS}
    emitted = {
        token for seed in range(12) for token in ask(engine, PROMPT, seed=seed, **settings).ids
    }
    assert max(emitted) == 59


def test_swapped_tokens_are_refused_by_id(make_model, target):
    with pytest.raises(SetupError, match=r"differ at id 17: it is '▁w17' in .* and '▁w40' in"):
        tiny.engine(make_model(swap=(17, 40)), target)


def test_random_weights_accept_each_slot_with_chance_epsilon():
    engine = tiny.engine("toy-draft", "toy-target")
    settings = {
        "verifier": "lossy",
        "epsilon": 0.8,
        "strict_tokens": 0,
        "max_tokens": 300,
        **ENDLESS,
    }
    answers = [submit(engine, [5, seed], seed=seed, **settings) for seed in range(16)]
    drain(engine)
    rounds = sum(answer.summary.receipt["rounds"] for answer in answers)
    assert 16 * 300 / rounds == pytest.approx((1 - 0.8**6) / 0.2, abs=0.15)
    assert answers[0].summary.receipt["synthetic_acceptance"] is True
