"""A program written against the latest release keeps working, after the changelog's steps."""

import pkgutil
import tomllib
from pathlib import Path

import pytest

import draftgate
from draftgate.cli import app
from tests.released import surface, usage
from tests.released.stored import COMPUTED, LATEST, RELEASE, assert_kept, losses, snapshot
from tests.support.commands import invoke


def test_every_flag_is_still_there_with_its_default():
    assert losses(snapshot("commands", LATEST), surface.commands()) == [
        "/draftgate calibrate/--strict-tokens/default was '' and is '4'",
        "/draftgate calibrate/--strict-count/default was 'tokens' and is 'decisions'",
    ]


@pytest.mark.parametrize("part", ["recipes", "python", "parameters"])
def test_every_name_is_still_there_with_its_default(part):
    assert_kept(snapshot(part, LATEST), getattr(surface, part)())


@pytest.mark.parametrize("part", ["commands", "python"])
def test_what_was_added_can_be_left_out(part):
    today = getattr(surface, part)()
    assert not [
        f"{owner}: {name}"
        for owner, released in snapshot(part, LATEST).items()
        for name, traits in today[owner].items()
        if name not in released and isinstance(traits, dict) and "default" not in traits
    ]


@pytest.mark.parametrize("program", surface.PROGRAMS)
def test_the_programs_are_installed(program, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert callable(pkgutil.resolve_name(project["scripts"][program]))


def test_no_parameter_takes_less_than_it_did():
    for verifier, parameters in snapshot("edges", LATEST).items():
        for parameter, values in parameters.items():
            for value in values:
                surface.admits(verifier, parameter, value)


def test_a_new_repository_declares_every_tensor_and_requires_none(tmp_path):
    invoke(app, "repository", tmp_path, *usage.TOY_FLAGS)
    today = surface.tensors(tmp_path)
    assert_kept(snapshot("tensors", LATEST), today)
    for model in surface.MODELS:
        assert all(each.endswith("optional") for each in today[f"{model} input"].values())


def test_requests_get_the_same_ids_receipts_and_refusals():
    requests = usage.counting_tokens(usage.REQUESTS)
    today = usage.local_outcomes(requests, min_strict_tokens=0, salt_seeds=False)
    released = snapshot("requests", LATEST)
    # A byte that can belong to no character is now in its own token's piece, and not the next one's.
    for receipt in (each["greedy"]["receipt"] for each in (released, today)):
        receipt["pieces"] = "".join(receipt["pieces"])
    assert_kept(released, today, COMPUTED)


def test_a_lossless_seed_gives_what_it_did_with_no_step_taken():
    requests = {name: usage.REQUESTS[name] for name in ("seeded", "filtered")}
    released = snapshot("requests", LATEST)
    for name, today in usage.local_outcomes(requests).items():
        assert today["token_ids"] == released[name]["token_ids"]


def test_generate_prints_the_same_json():
    assert losses(snapshot("generate", LATEST), usage.generate_json(), COMPUTED) == [
        "/receipt/strict_count was 'tokens' and is 'decisions'"
    ]


def test_the_metric_that_only_a_fault_shows_keeps_its_name():
    """No request can bring it about, and its module imports only inside Triton."""
    sources = Path(draftgate.__file__).parent.rglob("*.py")
    assert any('"failures_total"' in path.read_text() for path in sources)


@pytest.mark.parametrize(
    ("today", "lost"),
    [
        ({"ids": [1, 2], "flag": {"default": None, "new": 1}, "new": 1}, False),
        ({"ids": [1, 2], "flag": {}}, True),
        ({"ids": [1, 2], "flag": {"default": 0}}, True),
        ({"ids": [1, 2, 3], "flag": {"default": None}}, True),
        ({"ids": [2, 1], "flag": {"default": None}}, True),
    ],
)
def test_only_a_new_key_is_no_loss(today, lost):
    assert bool(losses({"ids": [1, 2], "flag": {"default": None}}, today)) == lost


def test_checkpoints_keep_their_fingerprints():
    assert_kept(snapshot("fingerprints"), surface.fingerprints(RELEASE))
