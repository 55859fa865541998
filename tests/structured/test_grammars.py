"""Grammars under speculation, against jsonschema, `re` and exact enumeration."""

import json
import math
import random
import re
import threading
from collections import Counter
from itertools import count

import jsonschema
import pytest

from draftgate.base.errors import RequestError, TooLongError
from draftgate.runners.protocol import ReturnLogits
from draftgate.text import constraint
from draftgate.text.grammar import GrammarCompiler
from tests.structured.letters import (
    PROMPT,
    babbling,
    guided,
    ids_of,
    lettered,
    random_schema,
    wishing,
)
from tests.support.script import VERIFIERS, Script, ask, drain, scripted, submit
from tests.support.walk import Walk, logits_of

LOOSEST = {
    "lossless": {},
    "lossy": {"epsilon": 1},
    "bild": {"fallback": 0, "rollback": 1000},
    "cascade": {"threshold": 1000},
    "fsd": {"threshold": 1000},
    "fly": {"threshold": 0},
    "mars": {"threshold": 0},
    "pad": {"sigma": 1, "min_target_prob": 0},
    "bounded": {"budget": 1000, "max_lift": 1000},
}


def test_200_schemas_all_validate_under_every_verifier_at_its_loosest():
    engine, chance, asked = lettered(max_batch_size=16, max_queue=200), random.Random(0), []
    for seed in range(200):
        schema, verifier = random_schema(chance), VERIFIERS[seed % len(VERIFIERS)]
        settings = guided("json_schema", json.dumps(schema)) | LOOSEST[verifier]
        settings |= {"verifier": verifier, "strict_tokens": 0, "temperature": seed % 2}
        settings |= {"drafter": chance.choice(["model", "model", "auto"]), "num_draft_tokens": 4}
        asked.append((schema, submit(engine, PROMPT, seed=seed, max_tokens=400, **settings)))
    drain(engine)
    for schema, answer in asked:
        assert answer.summary.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), schema)
    assert sum(answer.origins.count("relaxed") for _, answer in asked) > 50


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_lossless_sampling_has_the_masked_targets_distribution(monkeypatch, drafter):
    words, prompt = ["<end>", "a", "b", "c"], [1, 2, 1, 3, 1, 2]
    language = {"aab", "abab", "abc", "ca", "cab", "cc"}
    draft, target = logits_of(1, 4), logits_of(2, 4)

    def chance_of(text):
        ids, chance = [*map(words.index, text), 0], 1
        for at, token in enumerate(ids):
            following = {each[at : at + 1] for each in language if each.startswith(text[:at])}
            allowed = [words.index(each or "<end>") for each in following]
            weights = target(prompt + ids[:at]).div(0.8).exp()
            chance *= float(weights[token] / weights[allowed].sum())
        return chance

    walk, found, accepted = Walk().install(monkeypatch), Counter(), 0
    engine = scripted(draft, target, words, eos=[0])
    settings = guided("regex", "|".join(sorted(language))) | {"temperature": 0.8}
    for _ in walk:
        answer = ask(engine, prompt, drafter=drafter, num_draft_tokens=2, **settings)
        found[answer.text] += walk.chance
        accepted += answer.summary.accepted
    assert accepted
    assert found == pytest.approx({each: chance_of(each) for each in language}, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("json", "", r"\{.*\}"),
        ("regex", r"\d{3}/[a-f]+é", r"\d{3}/[a-f]+é"),
        ("ebnf_grammar", 'root ::= "(" [0-9] ("+" [0-9])? ")"', r"\(\d(\+\d)?\)"),
        ("ebnf_grammar", 'start: "x" N N\nN: /[0-9]/', r"x\d\d"),
    ],
)
def test_each_kind_of_guide_gives_the_constrained_targets_own_answer(kind, guide, pattern):
    alone, drafted = (
        ask(lettered(), PROMPT, num_draft_tokens=k, max_tokens=400, **guided(kind, guide))
        for k in (0, 5)
    )
    assert re.fullmatch(pattern, alone.text, re.DOTALL)
    assert (drafted.ids, drafted.summary.finish_reason) == (alone.ids, "stop")
    assert drafted.summary.receipt["mask_seconds"] > 0


def test_the_draft_is_masked_too():
    """It would say "z", where the grammar allows only digits."""
    draft = Script(lambda context: babbling(2)(context) + wishing(*"z" * 20)(context).clamp(min=15))
    answer = ask(lettered(draft), PROMPT, num_draft_tokens=4, **guided("regex", r"\d{12}"))
    assert answer.summary.acceptance_rate > 0.7


def test_forced_tokens_cost_no_draft_step():
    draft, target = Script(babbling(1)), Script(babbling(2))
    forced = "this is what must be said"
    answer = ask(lettered(draft, target), PROMPT, drafter="model", **guided("regex", forced))
    assert answer.text == forced
    assert len(target.passes) <= len(forced) / 4
    assert sum(want is not ReturnLogits.NONE for want, _ in draft.passes) <= len(target.passes)


@pytest.mark.parametrize("special", [False, True])
def test_a_grammar_starts_after_the_thought(special):
    target = wishing("<think>", *"hm", "</think>", "\n", *"no")
    markers = ids_of("<think>", "</think>") * special
    engine = lettered(target=target, thinks=True, special=markers)
    answer = ask(engine, PROMPT, return_events=True, **guided("regex", r"\d\d"))
    said = Counter()
    for update in answer:
        for kind, text in update.events:
            said[kind] = said.get(kind, "") + text
    assert said["reasoning"] == "hm"
    assert re.fullmatch(r"\d\d", said["text"])


@pytest.mark.parametrize(
    ("kind", "guide", "cause"),
    [
        ("json_schema", "{", "JSON"),
        ("json_schema", "[]", "is an object"),
        ("json_schema", '{"type": "colour"}', "colour"),
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"$ref": "#/$defs/gone"}', "gone"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("ebnf_grammar", "root ::= missing", "missing"),
        ("ebnf_grammar", 'start: a "x"\na[max_tokens=3]: /[a-z]*/', "max_tokens"),
    ],
)
def test_a_bad_guide_is_refused_with_its_cause_and_harms_no_other(kind, guide, cause):
    engine = lettered()
    bad, good = submit(engine, PROMPT, **guided(kind, guide)), submit(engine, PROMPT, max_tokens=3)
    drain(engine)
    with pytest.raises(RequestError, match=f"guided_decoding_guide.*{cause}"):
        bad[-1].result()
    assert good.ids == ask(engine, PROMPT, max_tokens=3).ids


def test_a_guide_past_the_limit_is_refused_before_it_is_read():
    with pytest.raises(TooLongError, match="at most 100 bytes"):
        submit(lettered(max_guide_bytes=100), PROMPT, **guided("regex", "(" * 101))


def test_compiling_stalls_no_other_request(monkeypatch):
    release, compile_now = threading.Event(), GrammarCompiler.compile
    monkeypatch.setattr(
        GrammarCompiler, "compile", lambda *given: release.wait() and compile_now(*given)
    )
    engine = lettered()
    slow = submit(engine, PROMPT, **guided("regex", "ok"))
    plain = submit(engine, PROMPT, max_tokens=20, ignore_eos=True)
    for _ in range(30):
        engine.step()
    waited, done = not slow, len(plain.ids)
    release.set()
    drain(engine)
    assert (waited, done, slow.text) == (True, 20, "ok")


def test_a_grammar_survives_preemption():
    def answers(pages):
        draft, target = (Script(babbling(seed), pages=pages, context=48) for seed in (1, 2))
        engine = lettered(draft, target)
        settings = {"num_draft_tokens": 3, "max_tokens": 40} | guided("regex", r"(x[a-f]\d){10}")
        asked = [submit(engine, [first], **settings) for first in (1, 2, 3)]
        drain(engine)
        return [each.text for each in asked], [each.summary.receipt for each in asked]

    (roomy, _), (tight, receipts) = answers(512), answers(14)
    assert tight == roomy
    assert all(re.fullmatch(r"(x[a-f]\d){10}", each) for each in tight)
    assert sum(each["preemptions"] for each in receipts)


def test_log_probabilities_are_those_before_the_mask():
    answer = ask(lettered(), PROMPT, return_log_probs=True, **guided("regex", "q"))
    expected = babbling(2)(PROMPT).log_softmax(-1)[answer.ids[0]]
    assert answer[0].log_probs[0] == pytest.approx(float(expected), abs=1e-5)
    assert math.exp(expected) < 0.5


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {f"d{at}": {"items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(1500)}
    schema = json.dumps({"$ref": "#/$defs/d0", "$defs": links | {"d1500": {}}})
    engine, updates = lettered(target=wishing("7")), []
    engine.submit(PROMPT, guided("json_schema", schema), updates.append)
    while engine.busy:
        engine.step()
    assert updates[0].error or updates[0].text == "7"


def test_a_grammar_whose_masks_hold_up_the_engine_is_ended(monkeypatch):
    monkeypatch.setattr(constraint.time, "thread_time", count(step=0.05).__next__)
    with pytest.raises(RequestError, match="take too long"):
        ask(lettered(), PROMPT, max_tokens=90, **guided("regex", "[a-z]{90}"))[-1].result()


def test_a_prompt_cannot_open_a_thought_for_a_model_that_has_none():
    answer = ask(lettered(), ids_of("<think>"), **guided("regex", r"\d\d"))
    assert (len(answer.text), answer.text.isdecimal()) == (2, True)


def test_any_json_may_be_laid_out_but_white_space_cannot_go_on_for_ever():
    def said(text):
        engine = lettered(wishing(*text), wishing(*text))
        return ask(engine, PROMPT, guided_decoding_guide_type="json", max_tokens=99).text

    assert said('{\n "a": 1\n}') == '{\n "a": 1\n}'
    assert not said("{" + " " * 90).startswith("{" + " " * 41)
