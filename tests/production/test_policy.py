import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from draftgate.admission.request import AdmissionConfig, Request
from draftgate.admission.settings import STEERING, Settings
from draftgate.base.errors import RequestError, SetupError
from draftgate.base.options import Limits
from tests.engine.test_correction import ANYTHING, D, T, engine_with
from tests.structured.letters import WORDS
from tests.support.script import ask, certain, constant, scripted

EXAMPLE = Path(__file__).with_name("policy.toml")


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "policy.toml").write_text(text)
        return tmp_path / "policy.toml"

    return written


def admission(path, **limits):
    return AdmissionConfig.of(
        Limits(policy=path, **limits), 1000, 10, has_pivot_head=False, drafters=("model", "lookup")
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"verifier": "mars"}, "verifier: must be one of lossless, lossy, fsd on this server"),
        ({"verifier": "lossy", "epsilon": "0.6"}, "epsilon: must be at most 0.5"),
        ({"preset": "fast", "epsilon": 0.6}, "epsilon: must be at most 0.5"),
        ({"verifier": "FSD", "divergence": "TV"}, "divergence: must be one of js"),
        ({"temperature": 2}, "temperature: must be at most 1.5"),
        ({"num_draft_tokens": 6}, "num_draft_tokens: must be at most 5"),
        ({"preset": "fast", "strict_tokens": 3}, "strict_tokens: must be at least 4"),
        ({"preset": "slow"}, "preset: must be one of fast"),
    ],
)
def test_a_request_outside_the_policy_is_refused(values, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        Request.admit([1], values, admission(EXAMPLE))


def test_the_shipped_example_allows_only_what_has_a_guarantee():
    shipped = admission(Path(__file__).parents[2] / "deploy" / "policy.toml")
    assert Request.admit([1], {"preset": "fast"}, shipped).rule.name == "bounded"
    with pytest.raises(RequestError, match=r"^verifier: must be one of lossless, bounded"):
        Request.admit([1], {"verifier": "lossy"}, shipped)


def test_bounds_hold_for_values_that_were_not_sent(write):
    policy = admission(
        write("[bounds]\ntemperature.max = 0.5\nmax_tokens.max = 20\nlossy.epsilon.max = 0.1")
    )
    for values, field in (({"top_k": 5}, "temperature"), ({"verifier": "lossy"}, "epsilon")):
        with pytest.raises(RequestError, match=f"^{field}: must be at most"):
            Request.admit([1], values, policy)
    assert Request.admit([1], {"fill_context": True}, policy).max_tokens == 20


@pytest.mark.parametrize(
    ("more", "divergences"),
    [
        ("", ["js"]),
        ("presets.a = { verifier = 'fsd', divergence = 'KL' }", ["kl"]),
        ("bounds.fsd.divergence = ['js', 'tv']", ["js", "tv"]),
    ],
)
def test_a_bounded_threshold_cannot_be_read_on_another_scale(write, more, divergences):
    policy = admission(write(f"bounds.fsd.threshold.max = 0.8\n{more}"))
    for name in ("js", "kl", "tv"):
        refused = pytest.raises(RequestError, match=r"^divergence: must be one of")
        with nullcontext() if name in divergences else refused:
            Request.admit([1], {"verifier": "fsd", "divergence": name}, policy)


def test_defaults_then_a_preset_then_the_request(write):
    defaults = '[defaults]\nverifier="fsd"\nthreshold=0.01\nschedule="power"\ngamma=3\n'
    path = write(defaults + "[presets.Warm]\ntemperature=0.7\nthreshold=0.02")
    policy = admission(path, verifiers="all")

    def admitted(**values):
        request = Request.admit([1], values, policy)
        return (
            request.rule.name,
            request.rule.threshold,
            request.temperature,
            request.boundable_settings().get("gamma"),
        )

    assert admitted() == admitted(verifier="FSD") == ("fsd", 0.01, 0, 3)
    assert admitted(preset="warm") == ("fsd", 0.02, 0.7, 3)
    assert admitted(preset="WARM", verifier="fly", schedule="step", temperature=1) == (
        "fly",
        0.1,
        1,
        None,
    )


@pytest.mark.parametrize(
    ("flag", "file", "floor"), [(None, None, 4), (None, 1, 1), (2, 1, 2), (0, 6, 6), (0, None, 0)]
)
def test_the_floor_is_the_higher_of_those_given(write, flag, file, floor):
    path = write("" if file is None else f"min_strict_tokens = {file}")
    assert admission(path, min_strict_tokens=flag).floor == floor


def test_the_policys_floor_and_markers_act_in_the_engine(write):
    policy = write('min_strict_tokens = 2\nstrict_count = "tokens"\nrearm_on = ["[INST]"]')
    engine = engine_with([D, D, 7, D], policy=policy)
    assert (
        ask(engine, [T], **ANYTHING, strict_tokens=2, schedule="linear", max_tokens=6).text
        == "tt[INST]ttd"
    )


def test_a_salt_changes_what_a_seed_gives_and_stays_secret(write):
    def answer(salt):
        engine = scripted(
            constant([0.5, 0.5]), constant([0.5, 0.5]), policy=write(f'seed_salt = "{salt}"')
        )
        return ask(engine, [0], seed=1, temperature=1, max_tokens=40)

    assert answer("pepper").ids == answer("pepper").ids != answer("").ids
    assert "pepper" not in str(answer("pepper").summary)
    # Nor can a client test a guess at the salt against the policy's digest.
    assert answer("pepper").summary.receipt["policy"] == answer("").summary.receipt["policy"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("verifiers = [", "Invalid value"),
        ("version = 2", "version: this draftgate reads version 1"),
        (
            "min_strict_token = 4",
            "min_strict_token: unknown name; the nearest valid one is 'min_strict_tokens'",
        ),
        ('verifiers = ["losy"]', "verifiers: .*nearest is 'lossy'"),
        (
            'verifiers = []\ndefaults.verifier = "fsd"',
            "defaults.verifier: must be one of lossless ",
        ),
        ("[defaults]\ntop_p = 3", "defaults.top_p: must be"),
        ('[defaults]\nid = "x"', "defaults.id: can only be set by a request"),
        ('[presets.a]\nverifier = "pad"', "presets.a.verifier: pad needs a pivot head"),
        (
            "[presets.a]\ntemperature = 2\n[bounds]\ntemperature.max = 1",
            "presets.a.temperature: must be at most 1",
        ),
        ("[bounds]\nepsilon.max = 1", "bounds.epsilon: .*'lossy.epsilon'"),
        ("[bounds]\ntemperature = 1", "bounds.temperature: .*must be a table"),
        ("[bounds]\ntemperature.maximum = 1", "bounds.temperature: maximum: unknown name"),
        ("[bounds]\ntemperature.max = nan", "bounds.temperature: max: must be a finite number"),
        ("[bounds]\ngamma = {min = 2, max = 1}", "bounds.gamma: max: must not be below min"),
        ('[bounds.fsd]\ndivergence = ["l2"]', "bounds.fsd.divergence: .*a list from js, kl, tv"),
    ],
)
def test_a_bad_file_stops_the_start_with_the_key_and_the_cause(write, text, message):
    with pytest.raises(SetupError, match=rf"policy\.toml: {message}"):
        admission(write(text))


STEERED = {
    "logit_bias": {"logit_bias": {"1": 2.0}},
    "bad_words": {"bad_words": ["0"]},
    "guided_decoding_guide_type": {"guided_decoding_guide_type": "json"},
    "tool_choice": {"tool_choice": "required", "tools": '[{"name": "add"}]'},
}


@pytest.mark.parametrize("name", STEERING)
def test_a_policy_can_forbid_every_way_to_ban_or_bias_a_token_and_receipts_show_each(
    name, tmp_path
):
    (path := tmp_path / "policy.toml").write_text('forbidden = ["Steering"]')
    models = [lambda context: certain(1, len(WORDS))] * 2
    sent = {name: 2} | STEERED.get(name, {})
    receipt = ask(scripted(*models, WORDS), [0], max_tokens=2, **sent).summary.receipt
    assert json.dumps(receipt[name]) in (json.dumps(sent[name]), "2.0")
    engine = scripted(*models, WORDS, policy=path)
    with pytest.raises(RequestError, match=f"^{name}: cannot be set"):
        ask(engine, [0], max_tokens=2, **sent)
    unset = {name: Settings.model_fields[name].get_default(call_default_factory=True)}
    assert ask(engine, [0], max_tokens=2, **unset).ids == [1, 1]


@pytest.mark.parametrize(
    ("values", "refused"),
    [
        ({"logit_bias": {"1": -6}}, "logit_bias"),
        ({"logit_bias": {"1": 6}}, "logit_bias"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a"}, "guided_decoding"),
        ({"num_return_sequences": 3}, "num_return_sequences"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"min_p": 0.3}, "min_p"),
    ],
)
def test_bounds_on_biases_guides_and_the_size_of_a_reply(write, values, refused):
    bounds = [
        "logit_bias = {min = -5, max = 5}",
        'guided_decoding_guide_type = ["json"]',
        "num_return_sequences.max = 2",
        "top_logprobs.max = 2",
        "min_p.max = 0.2",
    ]
    policy = admission(write("\n".join(["[bounds]", *bounds])))
    Request.admit([1], {}, policy)
    Request.admit([1], {"logit_bias": {"1": 5}, "guided_decoding_guide_type": "json"}, policy)
    with pytest.raises(RequestError, match=f"^{refused}"):
        Request.admit([1], values, policy)
