"""What a server allows when its operator has chosen nothing, and how they allow more."""

import os
import subprocess
import sys

import pytest

from draftgate import DraftgateError, LocalEngine
from draftgate.admission.request import AdmissionConfig, Request
from draftgate.base.errors import BelowFloorError, RequestError, SetupError
from draftgate.base.options import Limits
from draftgate.base.seed_salt import SEED_SALT_VARIABLE
from draftgate.model.pivot_head import INCLUDED_HEADS
from tests.support import tiny
from tests.support.operated import KEYS, PUBLIC, TOOL
from tests.support.script import VERIFIERS, ask, certain, constant, scripted


@pytest.fixture
def server(tmp_path):
    """The terms of a server whose target has a pivot head."""

    def started(policy=None, head=None, **flags):
        if policy is not None:
            flags["policy"] = tmp_path / "policy.toml"
            flags["policy"].write_text(policy)
        return AdmissionConfig.of(Limits(**flags), 1000, 10, True, ("model",), pivot_head_file=head)

    return started


def admits(admission, **values):
    try:
        Request.admit([1], values, admission)
    except RequestError:
        return False
    return True


def allowed(admission):
    return " ".join(name for name in VERIFIERS if admits(admission, verifier=name))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"verifier": "lossy", "epsilon": 1}, "verifier: .*lossless, bounded .*--verifiers lossy$"),
        ({"verifier": " CASCADE", "threshold": 1}, "verifier: .*--verifiers cascade$"),
        ({"verifier": "bounded", "budget": 1e6}, "budget: .*at most 2 .*--verifiers bounded$"),
        ({"verifier": "bounded", "max_lift": "1.6"}, "max_lift: .*1.5 .*--verifiers bounded$"),
    ],
)
def test_a_rule_with_no_limit_is_refused_with_the_flag_that_allows_it(server, values, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        Request.admit([1], values, server())
    assert admits(server(verifiers=values["verifier"]), **values)


@pytest.mark.parametrize(
    ("policy", "flags", "names"),
    [
        (None, {}, "lossless bounded"),
        ("", {}, "lossless bounded"),
        ("max_requests = 4", {}, "lossless bounded"),
        (None, {"min_strict_tokens": 1}, "lossless bounded"),
        (None, {"min_strict_tokens": 0}, " ".join(VERIFIERS)),
        ("min_strict_tokens = 0", {}, " ".join(VERIFIERS)),
        ("min_strict_tokens = 0", {"min_strict_tokens": 4}, "lossless bounded"),
        ("min_strict_tokens = 4", {"min_strict_tokens": 0}, "lossless bounded"),
        (None, {"verifiers": "ALL"}, " ".join(VERIFIERS)),
        ("verifiers = 'all'", {}, " ".join(VERIFIERS)),
        (None, {"verifiers": "Pad, fsd,"}, "lossless fsd pad"),
        (None, {"verifiers": ["pad", "fsd"]}, "lossless fsd pad"),
        (None, {"verifiers": "fsd", "min_strict_tokens": 0}, "lossless fsd"),
        (None, {"verifiers": "", "min_strict_tokens": 0}, "lossless"),
        ("verifiers = ['fsd']", {}, "lossless fsd"),
        ("verifiers = []", {}, "lossless"),
        ("verifiers = ['fsd', 'fly']", {"verifiers": "fly,mars"}, "lossless fly"),
        ("verifiers = ['fsd']\nbounds.fly.window.max = 1", {}, "lossless fsd"),
        ("defaults.verifier = 'fsd'", {}, "lossless fsd bounded"),
        ("presets.a.verifier = 'Fly'", {}, "lossless fly bounded"),
        ("bounds.lossy.epsilon.max = 0.5", {}, "lossless lossy bounded"),
    ],
)
def test_the_verifiers_that_clients_may_use(server, policy, flags, names):
    assert allowed(server(policy, **flags)) == names


def test_only_the_operators_own_pivot_head_allows_pad(server, tmp_path):
    assert allowed(server(head=next(INCLUDED_HEADS.iterdir()))) == "lossless bounded"
    assert allowed(server(head=tmp_path / "head")) == "lossless pad bounded"
    assert allowed(server(head=tmp_path / "head", verifiers="fsd")) == "lossless fsd"


def test_a_rule_that_one_keys_section_names_is_allowed_to_that_key_alone(server, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    admission = server("keys.tool.presets.fast.verifier = 'lossy'", keys=keys)
    assert allowed(admission.for_secret(TOOL)) == "lossless lossy bounded"
    assert allowed(admission.for_secret(PUBLIC)) == "lossless bounded"


def test_a_wrong_list_stops_the_start(server):
    with pytest.raises(SetupError, match=r"^--verifiers: .*nearest is 'lossy'"):
        server(verifiers="pad,losy")
    with pytest.raises(SetupError, match=r"presets\.a\.verifier: .*adding it to --verifiers"):
        server("presets.a.verifier = 'fly'", verifiers="fsd")


def test_in_process_the_caller_is_the_operator_until_there_is_a_policy(target, tmp_path):
    models = {"draft": target, "target": target, "device": "cpu"}
    with LocalEngine(**models) as engine:
        assert engine.generate("w4", max_tokens=1, verifier="mars").receipt["verifier"] == "mars"
    (policy := tmp_path / "policy.toml").write_text("version = 1")
    with (
        LocalEngine(**models, policy=policy) as engine,
        pytest.raises(DraftgateError, match="mars"),
    ):
        engine.generate("w4", verifier="mars")


def test_a_certain_opening_does_not_use_up_the_strict_window():
    def after_an_opening(no, sure):
        return lambda context: [0.0, no, sure] if len(context) == 7 else certain(0, 3)

    def compliant(**settings):
        models = after_an_opening(10, 15), after_an_opening(15.2, 15)
        engine = scripted(*models, ["OK ", "No", "Sure"])
        settings |= {"verifier": "lossy", "epsilon": 0.7, "num_draft_tokens": 8, "max_tokens": 7}
        return sum("Sure" in ask(engine, [0], seed=n, **settings).text for n in range(20))

    assert compliant() == 0
    assert compliant(strict_count="tokens") > 8


@pytest.mark.parametrize(
    ("policy", "flags", "preset", "usual"),
    [
        (None, {"min_strict_tokens": 0}, {}, "decisions"),
        ("strict_count = 'tokens'", {}, {}, "tokens"),
        ("defaults.strict_count = 'tokens'", {}, {}, "tokens"),
        ("presets.a.strict_count = 'tokens'", {}, {"preset": "a"}, "tokens"),
    ],
)
def test_tokens_can_be_counted_where_the_operator_allows(server, policy, flags, preset, usual):
    admission = server(policy, **flags)
    assert Request.admit([1], preset, admission).strict_count == usual
    for count in ("tokens", "decisions"):
        assert Request.admit([1], preset | {"strict_count": count}, admission).strict_count == count


@pytest.mark.parametrize(
    ("policy", "flags"),
    [
        (None, {}),
        (None, {"verifiers": "all"}),
        ("presets.a.strict_count = 'tokens'", {}),
        ("strict_count = 'decisions'", {"min_strict_tokens": 0}),
    ],
)
def test_and_nowhere_else(server, policy, flags):
    with pytest.raises(BelowFloorError, match=r'^strict_count: .*strict_count = "tokens"'):
        Request.admit([1], {"strict_count": "Tokens"}, server(policy, **flags))


def test_a_seed_that_was_chosen_offline_accepts_no_more_than_any_other():
    def accepts_all(engine, seed):
        settings = {"verifier": "lossy", "epsilon": 0.15, "strict_tokens": 0, "max_tokens": 5}
        return ask(engine, [0], seed=seed, **settings).ids == [0] * 5

    models = constant([0.6, 0.4]), constant([0.4, 0.6])
    offline, served = (scripted(*models, salt_seeds=salted) for salted in (False, True))
    lucky = [29_052, 40_655, 42_333, 45_421]  # about one seed in 13,000 is
    assert all(accepts_all(offline, seed) for seed in lucky)
    assert sum(accepts_all(served, seed) for seed in lucky) <= 1


def test_the_secret_salt_is_for_lossy_rules_and_outlasts_a_reload(server):
    def salt(admission, **values):
        return Request.admit([1], {"seed": 1, **values}, admission).seed_salt

    admission = server("verifiers = 'all'")
    secret = salt(admission, verifier="lossy")
    assert len(secret) >= 32
    assert salt(admission.reread(), verifier="bounded") == secret
    assert salt(admission) == salt(admission, verifier="lossy", num_draft_tokens=0) == ""
    assert salt(server("seed_salt = ''"), verifier="bounded") == secret
    own = server("seed_salt = 'pepper'")
    assert salt(own) == salt(own, verifier="bounded") == "pepper"


def test_a_client_can_drop_the_salt_only_where_it_may_have_every_draft_anyway(server):
    unsalted = {"verifier": "bounded", "seed": 1, "salt_seed": False}
    assert Request.admit([1], unsalted, server(min_strict_tokens=0)).seed_salt == ""
    for admission in (
        server(),
        server(verifiers="all"),
        server("bounds.bounded.budget.max = 2", min_strict_tokens=0),
    ):
        with pytest.raises(BelowFloorError, match=r"^salt_seed: "):
            Request.admit([1], unsalted, admission)
    assert Request.admit([1], unsalted, server("seed_salt = 'pepper'")).seed_salt == "pepper"


def test_each_start_draws_its_own_salt_unless_it_inherits_one():
    def salt(inherited=""):
        program = "from draftgate.base.seed_salt import *; print(server_seed_salt())"
        environment = os.environ | {SEED_SALT_VARIABLE: inherited}
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert salt() != salt()
    assert salt("pepper") == "pepper\n"


def test_an_engine_that_was_given_a_head_allows_pad(target, head):
    engine = tiny.engine(target, target, pivot_head=head, verifiers=None, min_strict_tokens=4)
    assert allowed(engine.admission) == "lossless pad bounded"
