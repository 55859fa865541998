"""What the commands say before anything is served."""

from importlib.metadata import version

import pytest

from draftgate.base.errors import SetupError, TooLongError, require_extra
from draftgate.cli import app
from draftgate.text.prompts import PromptEncoder
from draftgate_build.cli import app as build_app
from draftgate_load.cli import app as load_app
from tests.support import tiny
from tests.support.commands import invoke


@pytest.mark.parametrize("command", [app, build_app, load_app])
def test_every_command_has_a_version(command):
    assert invoke(command, "--version") == f"draftgate {version('draftgate')}\n"


def test_a_missing_extra_is_named_as_pip_would_find_it():
    with pytest.raises(SetupError, match=r"`pip install 'draftgate\[load\]'`"):
        require_extra("load", "no_such_module")


def test_repository_checks_before_it_writes(target, make_model, tmp_path):
    folder, policy = tmp_path / "models", tmp_path / "policy.toml"
    policy.write_text("verifiers = ['lossy']\ndefaults.verifier = 'fsd'")
    for flags, message in [
        ([f"--draft={target}", f"--policy={policy}"], "defaults.verifier"),
        ([f"--draft={make_model(swap=(5, 6))}"], "the tokenizers differ"),
        (["--draft=no-such-folder"], "is not a folder"),
    ]:
        with pytest.raises(SetupError, match=message):
            invoke(app, "repository", folder, f"--target={target}", *flags)
        assert not folder.exists()


def test_repository_writes_for_paths_that_only_the_server_has(tmp_path):
    invoke(
        app,
        "repository",
        tmp_path,
        "--draft=none",
        "--target=/absent/model",
        "--policy=/absent/policy",
    )
    assert "/absent/policy" in (tmp_path / "speculator" / "config.pbtxt").read_text()


def test_an_empty_policy_is_warned_of(target, tmp_path, caplog):
    (tmp_path / "policy.toml").write_text("# nothing yet")
    tiny.engine(target, target, policy=tmp_path / "policy.toml")
    assert "is empty, and so sets no limit of its own" in caplog.text


def test_a_prompt_that_cannot_fit_is_refused_after_a_part_of_it(monkeypatch):
    tokenizer, read = tiny.tokenizer(), []
    encoder, encode = PromptEncoder(tokenizer, 1 << 20, context=3000), tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **rest: read.append(text) or encode(text, **rest)
    )
    with pytest.raises(TooLongError):
        encoder.encode("w4 " * 340_000)
    assert 0 < len("".join(read)) < 20_000
    assert len(encoder.encode("w4444444444 " * 2990)) <= 2992  # many bytes, and still room
