"""Pinning a hub model, against a cache in the hub's own layout with the network off."""

import shutil

import pytest
from huggingface_hub import constants

from draftgate import LocalEngine
from draftgate.assembly.loading import prepare
from draftgate.assembly.pairing import SMALL_TARGET, USUAL_DRAFTS, choose_models, open_pair
from draftgate.base.errors import SetupError
from draftgate.base.options import Limits, ModelOptions
from draftgate.model.stored import open_checkpoint

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


@pytest.fixture
def hub(make_model, tmp_path, monkeypatch):
    """The tag `v1` is the old commit, and `main` the new one."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for seed, (ref, commit) in enumerate({"v1": OLD, "main": NEW}.items()):
        shutil.copytree(make_model(seed=seed), repository / "snapshots" / commit)
        (repository / "refs" / ref).write_text(commit)
    return repository


@pytest.mark.parametrize(
    ("options", "commits"),
    [
        ({}, (NEW, NEW)),
        ({"target": f"{NAME}@v1"}, (NEW, OLD)),
        ({"revision": OLD}, (NEW, OLD)),
        ({"draft": f"{NAME}@{OLD}", "draft_revision": OLD}, (OLD, NEW)),
        ({"draft_revision": "v1", "revision": "main"}, (OLD, NEW)),
    ],
)
def test_each_model_is_served_at_its_own_commit(hub, options, commits):
    told, asked = [], ModelOptions(**{"draft": NAME, "target": NAME, "device": "cpu"} | options)
    served = prepare(asked, Limits(), told.append)
    assert (served.draft, served.target) == (NAME, NAME)
    assert (served.draft_revision, served.revision) == commits
    for line, opened, commit in zip(told, open_pair(served), commits, strict=True):
        assert f"{NAME} at commit {commit}" in line
        assert opened.fingerprint == open_checkpoint(str(hub / "snapshots" / commit)).fingerprint


def test_the_weights_are_the_configs_though_the_branch_moves_in_between(hub):
    opened = open_checkpoint(NAME)
    (hub / "refs" / "main").write_text(OLD)
    assert opened.fingerprint == open_checkpoint(f"{NAME}@{NEW}").fingerprint
    assert opened.fingerprint != open_checkpoint(NAME).fingerprint


def test_a_pinned_target_keeps_its_usual_draft():
    pinned = f"{SMALL_TARGET}@refs/pr/1"
    assert choose_models(ModelOptions(target=pinned)) == (USUAL_DRAFTS[SMALL_TARGET], pinned)


def test_a_folder_may_have_an_at_sign_in_its_name(target, tmp_path):
    folder = str(shutil.copytree(target, tmp_path / "model@v2"))
    opened = open_checkpoint(folder)
    assert (opened.name, opened.commit) == (folder, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": f"{NAME}@v1", "revision": "main"}, "--revision is 'main', but .* another"),
        ({"target": "toy-target", "revision": "v1"}, "--revision is for a model on the hub"),
        ({"target": ".", "revision": "v1"}, "--revision is for a model on the hub"),
        ({"draft_revision": "v1"}, "--draft-revision is for a model on the hub"),
        ({"revision": "v9"}, "owner/model@v9 .* the hub did not give it"),
    ],
)
def test_a_revision_that_cannot_apply_is_refused(hub, options, message):
    with pytest.raises(SetupError, match=message):
        open_pair(ModelOptions(**{"draft": "none", "target": NAME} | options))


def test_a_receipt_has_the_commits(hub):
    with LocalEngine(draft=NAME, target=NAME, revision="v1", device="cpu") as engine:
        receipt = engine.generate("w4", max_tokens=1).receipt
    assert (receipt["draft_revision"], receipt["revision"]) == (NEW, OLD)
