"""Where an answer ends, and what is counted."""

import math
import time

import pytest
import torch

from draftgate.base.errors import GenerationError, OverloadedError, RequestError
from tests.support.script import VERIFIERS, Script, ask, certain, drain, reciting, scripted, submit

WORDS = ["A", "B", "#", "C", "D", "<eos>", "<eot>"]
A, B, HASH, C, D, EOS, EOT = range(7)


def saying(target_tokens, draft_tokens=None, **arguments):
    draft, target = (reciting(each, 7) for each in (draft_tokens or target_tokens, target_tokens))
    return scripted(draft, target, WORDS, [EOS, EOT], **arguments)


@pytest.mark.parametrize("end", [EOS, EOT])
@pytest.mark.parametrize("slot", range(5))
def test_nothing_after_eos_is_emitted_or_counted(slot, end):
    answer = ask(saying([A] * slot + [end, B]), [A], num_draft_tokens=4, return_log_probs=True)
    assert (answer.ids, answer.text) == ([A] * slot + [end], "A" * slot)
    assert answer.summary.finish_reason == "stop"
    assert answer.summary.accepted == answer.summary.drafted == min(slot + 1, 4)
    assert len(answer.origins) == len(answer[0].log_probs) == slot + 1


def test_a_rejected_eos_does_not_stop():
    answer = ask(saying([A, B, C], [A, EOS]), [A], max_tokens=4)
    assert (answer.text, answer.summary.finish_reason) == ("ABCC", "length")


def test_end_id_replaces_the_models_own():
    assert ask(saying([A, EOS, B, C]), [A], end_id=B).ids == [A, EOS, B]


@pytest.mark.parametrize(("max_tokens", "reason"), [(4, "stop"), (3, "stop"), (2, "length")])
def test_a_stop_word_inside_a_block(max_tokens, reason):
    answer = ask(saying([A, B, HASH, C, D]), [A], stop_words=["#"], max_tokens=max_tokens)
    assert (answer.text, answer.summary.finish_reason) == ("AB", reason)


@pytest.mark.parametrize("k", range(5))
def test_no_part_of_a_stop_word_is_streamed_and_a_false_start_is_flushed(k):
    engine, settings = (
        saying([A, HASH, C, A, HASH, C, D, B]),
        {"stream": True, "num_draft_tokens": k},
    )
    assert ask(engine, [A], stop_words=["#CD"], **settings).text == "A#CA"
    assert ask(engine, [A], stop_words=["#CD"], max_tokens=6, **settings).text == "A#CA#C"


def test_a_special_token_can_be_a_stop_word():
    assert ask(saying([A, EOT, B]), [A], ignore_eos=True, stop_words=["<eot>"]).ids == [A, EOT]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("verifier", VERIFIERS)
def test_min_tokens_holds_under_every_verifier(verifier, temperature):
    answer = ask(
        saying([EOS]),
        [A],
        verifier=verifier,
        temperature=temperature,
        min_tokens=6,
        strict_tokens=0,
    )
    assert len(answer.ids) == 7
    assert answer.ids.index(EOS) == 6
    assert EOT not in answer.ids


def failing_after(token, value=math.nan):
    return lambda context: (
        [value] * 7 if context[0] == token and len(context) > 3 else certain(B, 7)
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("k", [0, 5])
def test_a_broken_target_row_fails_only_its_request(k, value):
    engine = scripted(reciting([B], 7), failing_after(C, value), WORDS)
    bad, good = (submit(engine, [first], max_tokens=9, num_draft_tokens=k) for first in (C, A))
    drain(engine)
    assert good.text == "B" * 9
    with pytest.raises(GenerationError, match="NaN"):
        bad[-1].result()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("verifier", VERIFIERS)
def test_the_target_carries_on_when_the_draft_is_broken(verifier, temperature):
    engine = scripted(failing_after(C), reciting([B], 7), WORDS)
    lenient = {"lossy": {"epsilon": 1}, "cascade": {"threshold": 1}, "fsd": {"threshold": 9}}
    settings = {"verifier": verifier, "strict_tokens": 0, **lenient.get(verifier, {})}
    answer = ask(engine, [C], temperature=temperature, max_tokens=9, num_draft_tokens=3, **settings)
    assert answer.text == "B" * 9
    assert answer.summary.accepted == 3


@pytest.mark.parametrize("temperature", [1e-4, 1e-44])
def test_a_tiny_temperature_gives_the_argmax(temperature):
    engine = scripted(lambda context: [90.0, 0.0, 89.0], lambda context: [89.9, 90.0, -90.0])
    assert ask(engine, [0], temperature=temperature, max_tokens=20).ids == [1] * 20


def test_ties_go_to_the_lowest_id():
    engine = scripted(lambda context: [0.0, 0.0, 1.0], lambda context: [0.0, 1.0, 1.0])
    assert (
        ask(engine, [0], max_tokens=8).ids == ask(engine, [0], max_tokens=8, top_k=1).ids == [1] * 8
    )


def test_cancelling_a_running_and_a_queued_request():
    engine = saying([A], max_batch_size=1)
    running, queued, other = (
        submit(engine, [A], id=letter * 16, max_tokens=50) for letter in "abc"
    )
    engine.step()
    engine.cancel("a" * 16)
    engine.cancel("b" * 16)
    drain(engine)
    assert [each.summary.finish_reason for each in (running, queued, other)] == [
        "cancelled",
        "cancelled",
        "length",
    ]
    assert (len(running.ids), len(queued.ids)) == (6, 0)


def test_a_short_id_cannot_be_cancelled():
    engine = saying([A])
    answer = submit(engine, [A], id="7")
    with pytest.raises(RequestError, match="at least 16"):
        engine.cancel("7")
    drain(engine)
    assert answer.summary.finish_reason == "length"


def test_a_deadline_ends_running_and_queued_requests(monkeypatch):
    engine = saying([A], max_batch_size=1)
    answers = [submit(engine, [A], timeout_s=60) for _ in range(2)]
    engine.step()
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    drain(engine)
    assert [(each.summary.finish_reason, each.text) for each in answers] == [
        ("timeout", "A" * 6),
        ("timeout", ""),
    ]


def test_a_full_queue_refuses_until_there_is_room():
    engine = saying([A], max_batch_size=2, max_queue=3)
    for _ in range(5):
        submit(engine, [A], max_tokens=3)
    with pytest.raises(OverloadedError, match=r"^overloaded:"):
        submit(engine, [A])
    drain(engine)
    assert ask(engine, [A], max_tokens=3).text == "AAA"


def test_an_exception_in_a_pass_fails_those_who_ran_and_spares_the_queue():
    def logits(context):
        if context[0] == C:
            raise torch.OutOfMemoryError("out of memory")
        return certain(B, 7)

    engine = scripted(reciting([B], 7), Script(logits), WORDS, max_batch_size=1)
    bad, good = submit(engine, [C]), submit(engine, [A], max_tokens=3)
    drain(engine)
    assert "out of memory" in str(bad[-1].error)
    assert good.text == "BBB"
