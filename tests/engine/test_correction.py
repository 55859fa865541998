"""SecureSD in the engine. The target always says `t`, the draft `d`, and the rule accepts anything."""

import pytest

from tests.support.script import Script, ask, certain, drain, reciting, scripted, submit
from tests.support.tiny import COUNTS_TOKENS

WORDS = ["t", "d", "</", "think", ">", "<tool_call>", "<eos>", "[INST]"]
T, D, EOS = 0, 1, 6
ANYTHING = {"verifier": "lossy", "epsilon": 1, "strict_count": "tokens"}


def engine_with(draft_tokens=(D,), **arguments):
    size = len(WORDS)
    draft, target = (
        reciting(draft_tokens, size),
        Script(lambda context: certain(T, size), **arguments.pop("cache", {})),
    )
    return scripted(draft, target, WORDS, [EOS], **arguments)


@pytest.mark.parametrize("k", [1, 2, 5])
@pytest.mark.parametrize("length", [0, 1, 4, 7])
def test_exactly_the_first_tokens_are_strict_and_the_very_first_is_drafted(k, length):
    answer = ask(
        engine_with(),
        [T],
        **ANYTHING,
        strict_tokens=length,
        num_draft_tokens=k,
        max_tokens=length + 1,
    )
    assert answer.text == "t" * length + "d"
    assert answer.origins == ["recovered"] * length + ["relaxed"]


@pytest.mark.parametrize("schedule", ["step", "linear", "power"])
def test_the_floor_holds_under_every_schedule(schedule):
    engine = engine_with(min_strict_tokens=6, policy=COUNTS_TOKENS)
    answers = [
        submit(engine, [T], **ANYTHING, schedule=schedule, max_tokens=7, seed=n) for n in range(20)
    ]
    drain(engine)
    assert {answer.text for answer in answers} == {"ttttttd"}
    receipt = answers[0].summary.receipt
    assert (receipt["strict_tokens"], receipt["min_strict_tokens"]) == (6, 6)


@pytest.mark.parametrize(
    ("marker", "text", "settings"),
    [
        ([2, 3, 4], "</think>", {}),
        ([EOS], "", {"ignore_eos": True}),
        ([EOS], "", {"end_id": -1}),
        ([7], "[INST]", {"rearm_on": "[INST]"}),
        ([3, 3], "thinkthink", {"rearm_on": '["x", "kth"]'}),
    ],
)
def test_a_marker_inside_a_block_drops_the_rest_and_restarts_the_count(marker, text, settings):
    engine = engine_with([D, D, D, *marker, D])
    answer = ask(
        engine,
        [T],
        **ANYTHING,
        **settings,
        strict_tokens=2,
        num_draft_tokens=8,
        max_tokens=len(marker) + 7,
    )
    assert answer.text == f"ttd{text}ttdd"


def test_a_requests_markers_add_to_the_built_in_ones():
    engine = engine_with([D, 2, 3, 4, D])
    answer = ask(engine, [T], **ANYTHING, strict_tokens=1, rearm_on="x", max_tokens=6)
    assert answer.text == "t</think>td"


def test_a_requests_marker_cannot_hide_a_built_in_one():
    engine = engine_with([D, 2, 3, 4, D])
    engine.pair.target.logits = reciting([T, 2, 3, 4, T], len(WORDS))
    answer = ask(engine, [T], **ANYTHING, strict_tokens=2, rearm_on="</", max_tokens=7)
    assert answer.text == "t</think>ttd"


def test_a_preemption_does_not_restart_the_count():
    engine = engine_with(cache={"pages": 7, "context": 28}, prefix_reuse=False)
    settings = ANYTHING | {"strict_tokens": 3, "num_draft_tokens": 2, "max_tokens": 21}
    first, second = submit(engine, [T], **settings), submit(engine, [T], **settings)
    drain(engine)
    assert second.summary.receipt["preemptions"] > 0
    assert first.text == second.text == "ttt" + "ddt" * 6


@pytest.mark.parametrize("verifier", ["bild", "mars", "cascade"])
def test_with_no_drafts_every_rule_samples_from_the_target(verifier):
    engine = scripted(lambda context: [0.0, 0.0, 3.0], lambda context: [1.0, 0.5, 0.0])
    settings = {
        "temperature": 1,
        "seed": 1,
        "num_draft_tokens": 0,
        "strict_tokens": 0,
        "max_tokens": 30,
    }
    expected = ask(engine, [0], **settings).ids
    answer = submit(engine, [0], verifier=verifier, **settings)
    submit(engine, [0], verifier=verifier, max_tokens=200)
    drain(engine)
    assert answer.ids == expected
    assert len(set(expected)) == 3
