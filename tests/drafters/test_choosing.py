"""Which drafter a request gets, a server with no draft model, and a drafter from outside."""

import pytest

from draftgate import LocalEngine
from draftgate.base.errors import RequestError, SetupError
from draftgate.cli import app
from draftgate.drafters import registry
from draftgate.drafters.guessing import GuessingDrafter
from tests.engine.test_tiny_models import mixed
from tests.support import engines, tiny
from tests.support.commands import invoke
from tests.support.script import ask, certain, drain, scripted, submit


def counting(context):
    return certain((context[-1] + 1) % 9, 9)


class Successor(GuessingDrafter):
    name = "successor"

    def guess(self, sequence, most):
        return [((sequence.tokens[-1] + n) % 9, 0.01) for n in range(1, most + 1)]


@pytest.mark.parametrize("asked", ["successor", "auto"])
def test_a_new_drafter_is_one_class_and_one_line(monkeypatch, asked):
    monkeypatch.setattr(registry, "DRAFTERS", [*registry.DRAFTERS, Successor])
    answer = ask(
        scripted(lambda context: certain(0, 9), counting), [0], max_tokens=12, drafter=asked
    )
    receipt = answer.summary.receipt
    assert answer.ids == [n % 9 for n in range(1, 13)]
    assert (receipt["rounds"], receipt["drafted_by"]) == (2, {"successor": 10})
    assert receipt["by_position"] == {"successor": {"drafted": [2] * 5, "accepted": [2] * 5}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "auto"),
        ({"seed": 1}, "model"),
        ({"num_draft_tokens": 3}, "model"),
        ({"seed": 1, "drafter": " LookUp "}, "lookup"),
    ],
)
def test_the_default_is_auto_unless_a_request_must_repeat(settings, expected):
    answer = ask(scripted(counting, counting), [0], max_tokens=2, **settings)
    assert answer.summary.receipt["drafter"] == expected


def test_a_policy_sets_the_default_and_is_checked_against_what_is_loaded(tmp_path, target):
    policy = tmp_path / "policy.toml"
    policy.write_text('[defaults]\ndrafter = "model"\n')
    assert (
        ask(scripted(counting, counting, policy=policy), [0]).summary.receipt["drafter"] == "model"
    )
    with pytest.raises(SetupError, match=r"defaults\.drafter: must be one of auto, lookup on"):
        tiny.engine("none", target, policy=policy)


def test_drafters_mix_in_a_starved_batch_and_each_request_equals_its_solo_run(draft, target, head):
    engine = tiny.engine(draft, target, pivot_head=head, kv_cache_tokens=160)
    requests = [
        (tiny.prompt(2 + n, n) * 2, mixed(n) | {"drafter": ["model", "lookup", "auto"][n % 3]})
        for n in range(8)
    ]
    together = [submit(engine, prompt, **settings) for prompt, settings in requests]
    drain(engine)
    assert any(each.summary.receipt["preemptions"] for each in together)
    for crowded, (prompt, settings) in zip(together, requests, strict=True):
        alone = ask(engine, prompt, **settings)
        assert (crowded.ids, crowded.origins) == (alone.ids, alone.origins)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_with_no_draft_model_look_up_serves_the_targets_ids(make_model, tmp_path, runtime):
    target, prompt = make_model(**engines.ARCHITECTURES["qwen2"]), tiny.prompt(8) * 2
    options = {"draft": "None", "target": target}
    if runtime == "onnx":
        assert engines.build(tmp_path, **options) == {"target": True}
        options = {"runtime": runtime, "engines": tmp_path}
    with LocalEngine(device="cpu", **options) as engine:
        alone = engine.generate(prompt, max_tokens=40, end_id=-1, num_draft_tokens=0)
        answer = engine.generate(prompt, max_tokens=40, end_id=-1, verifier="lossy", seed=0)
        with pytest.raises(RequestError, match="drafter: must be one of auto, lookup on this"):
            engine.generate(prompt, drafter="model")
    assert answer.token_ids == alone.token_ids
    assert answer.receipt["drafted_by"]["lookup"] == answer.drafted_tokens > 0


@pytest.mark.parametrize("command", [["eval"], ["pivot", "label"]])
def test_studies_of_the_draft_model_are_refused_without_one(target, tmp_path, command):
    with pytest.raises(SetupError, match="needs a draft model"):
        invoke(
            app,
            *command,
            "--task=password",
            "--draft=none",
            f"--target={target}",
            f"--out={tmp_path}",
        )
