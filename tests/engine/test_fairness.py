"""Keys share an engine with no policy, and a request's answers share what they can."""

import threading
import tracemalloc

import pytest

from draftgate.base.errors import OverloadedError, RequestError
from draftgate.engine import generation
from draftgate.runners.protocol import ReturnLogits
from draftgate.text.grammar import GrammarCompiler
from tests.support.script import Answer, Script, certain, drain, scripted

SECRETS = {name: name * 16 for name in "abc"}


def counting(context):
    return certain((context[-1] + 1) % 9, 9)


@pytest.fixture
def keyed(tmp_path):
    def make(pages=9999, **options):
        keys = tmp_path / "keys.toml"
        keys.write_text("[keys]\n" + "".join(f'{key} = "{one}"\n' for key, one in SECRETS.items()))
        models = (Script(counting, pages=pages, context=2048) for _ in range(2))
        return scripted(*models, keys=keys, **options)

    return make


def send(engine, key, prompt, **settings):
    answer = Answer()
    answer.generation = engine.submit(
        prompt, settings, answer.append, admission=engine.admission.for_key(key)
    )
    return answer


def steps_until(engine, answer):
    steps = 0
    while not answer:
        engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    ("floods", "prompt", "options"),
    [
        ([96, 96, 96], 1, {}),  # every place in the queue
        ([128], 1, {}),  # the batch
        ([1] * 20, 1500, {"prefill_tokens": 64, "prefix_reuse": False}),  # the prefill
        ([8], 40, {"pages": 60, "prefix_reuse": False}),  # the cache
    ],
    ids=["queue", "batch", "prefill", "pages"],
)
def test_a_short_request_passes_another_keys_flood(keyed, floods, prompt, options, ahead):
    engine = keyed(**options)
    engine.runs_ahead = ahead
    for count in floods:
        send(engine, "a", [1] * prompt, num_return_sequences=count, max_tokens=150)
    for _ in range(4):
        engine.step()
    short = send(engine, "b", [3] * 20, max_tokens=6)
    assert steps_until(engine, short) <= 3 + ahead
    assert short.ids == [4, 5, 6, 7, 8, 0]
    engine.cancel_all()
    drain(engine)


def test_busy_keys_come_to_equal_parts_of_the_batch_and_nobody_loses_a_token(keyed):
    engine, answers = keyed(max_batch_size=6), []
    for key in SECRETS:
        answers.append(send(engine, key, [0], num_return_sequences=8, max_tokens=60))
        engine.step(), engine.step()
    assert sorted(each.api_key for each in engine._scheduler.running) == [*"aabbcc"]
    drain(engine)
    expected = [[n % 9 for n in range(1, 61)]] * 8
    assert all([update.token_ids for update in each] == expected for each in answers)


def test_a_key_is_refused_past_its_share_only_once_the_places_are_full(keyed):
    engine = keyed(max_batch_size=2, max_queue=7)
    send(engine, "a", [0], num_return_sequences=9)
    send(engine, "b", [0], num_return_sequences=3)
    for key in "ab":
        with pytest.raises(OverloadedError, match="places are taken"):
            send(engine, key, [0])
    engine.cancel_all()
    drain(engine)
    send(engine, "b", [0], num_return_sequences=9)


def test_many_answers_with_long_phrases_take_little_memory(keyed):
    engine, phrases = keyed(), [f"{n:03} " * 64 for n in range(32)]
    long = {"stop_words": phrases, "rearm_on": phrases, "cache_salt": "s" * 100_000}
    tracemalloc.start()
    send(engine, "a", [0], num_return_sequences=128, **long)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_a_request_that_a_quota_refuses_has_no_answer_made(keyed, tmp_path, monkeypatch):
    policy = tmp_path / "policy.toml"
    policy.write_text("max_requests_per_minute = 1\n")
    engine = keyed(policy=policy)
    send(engine, "a", [0])
    monkeypatch.delattr(generation.AnswerGroup, "__init__")
    with pytest.raises(OverloadedError, match="a minute"):
        send(engine, "a", [0], num_return_sequences=128)


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("length", [1, 100])
def test_a_prompt_is_scored_and_described_once_for_all_its_answers(keyed, max_tokens, length):
    engine = keyed()
    scoring = {"prompt_logprobs": True, "top_logprobs": 2, "num_draft_tokens": 0}
    answers = send(
        engine, "a", [1] * length, num_return_sequences=10, max_tokens=max_tokens, **scoring
    )
    drain(engine)
    first, *others = (each.entries["prompt_logprobs"] for each in answers)
    assert (len(first), [each is first for each in others]) == (length, [True] * 9)
    assert [len(each.token_ids) for each in answers] == [max_tokens] * 10
    scored = sum(
        sum(counts) for want, counts in engine.pair.target.passes if want is ReturnLogits.ALL
    )
    assert scored == length - 1 + 10 * max_tokens


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_answers_that_wait_for_scores_fail_with_the_one_that_was_scoring(keyed, max_tokens):
    engine = keyed()
    answers = send(
        engine, "a", [1] * 9, num_return_sequences=3, max_tokens=max_tokens, prompt_logprobs=True
    )
    engine.pair.target.logits = lambda context: 1 / 0
    engine.step()
    engine.pair.target.logits = counting
    drain(engine)
    assert ["division by zero" in str(each.error) for each in answers] == [True] * 3


def test_a_key_compiles_a_schema_once_and_never_waits_for_anothers(keyed, monkeypatch):
    engine, compiled, free, compile_ = keyed(), [], threading.Event(), GrammarCompiler.compile

    def held_up(compiler, source, *rest):
        compiled.append(source)
        assert "9" not in source or free.wait(60)
        return compile_(compiler, source, *rest)

    def guided(key, pattern):
        return send(
            engine, key, [0], guided_decoding_guide_type="regex", guided_decoding_guide=pattern
        )

    monkeypatch.setattr(GrammarCompiler, "compile", held_up)
    for count in range(1, 5):
        guided("a", f"(1 |9){{{count}}}")
    for key in "bbc":
        answer = guided(key, "1 2 ")
        steps_until(engine, answer)
        assert answer.text == "1 2 "
    assert sum("9" not in each for each in compiled) == 2
    free.set()
    drain(engine)


def test_a_small_request_cannot_have_its_prompts_scores_copied_without_limit(keyed):
    engine, scores = keyed(), {"prompt_logprobs": True, "top_logprobs": 20, "max_tokens": 0}
    send(engine, "a", [1] * 1000, num_return_sequences=10, **scores)
    with pytest.raises(RequestError, match=r"num_return_sequences: .* at most 200000 "):
        send(engine, "a", [1] * 740, num_return_sequences=128, **scores)
