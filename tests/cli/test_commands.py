import json
import subprocess
import sys

import pytest

from draftgate.base.commands import printable
from draftgate.base.errors import DraftgateError
from draftgate.bench.results import BenchResults
from draftgate.cli import app
from tests.support import tiny
from tests.support.commands import invoke
from tests.support.script import ask


@pytest.fixture
def models(draft, target):
    return [f"--draft={draft}", f"--target={target}", "--device=cpu"]


def test_generate_gives_the_same_response_in_process_and_through_a_server(
    shared_server, shared_models
):
    draft, target = shared_models["draft"], shared_models["target"]
    models = [f"--draft={draft}", f"--target={target}", "--device=cpu"]
    flags = [
        "generate",
        "w4 w5",
        "--verifier=lossy",
        "-s",
        "epsilon=0.5",
        "-s",
        "top-k=9",
        "-s",
        "stop_words=w3 w3",
    ]
    flags += [
        "-s",
        "timeout_s=60",
        "-s",
        "return_log_probs=True",
        "--strict-tokens=4",
        "--seed=3",
        "--max-tokens=20",
    ]
    expected = ask(
        tiny.engine(draft, target),
        [tiny.BOS, 4, 5, 9],
        verifier="lossy",
        epsilon=0.5,
        top_k=9,
        strict_tokens=4,
        seed=3,
        max_tokens=20,
    )
    local = json.loads(invoke(app, *flags, *models, "--json"))
    assert (local["output_ids"], local["receipt"]["origins"]) == (expected.ids, expected.origins)
    assert invoke(app, *flags, *models) == expected.text + "\n"
    remote = json.loads(invoke(app, *flags, f"--url={shared_server.url}", "--json"))
    local["receipt"]["min_strict_tokens"] = 4  # in process there is no floor
    del remote["receipt"]["request_id"]
    for name, value in local.items():
        assert remote[name] == (value if name == "receipt" else pytest.approx(value, abs=1e-4))


def test_the_demo_answers_under_each_setting(models, head):
    output = invoke(
        app,
        "demo",
        *models,
        f"--pivot-head={head}",
        "--prompt=w4",
        "--system=w5",
        "--max-tokens=12",
    )
    for title in ("Target alone", "Lossless", "Lossy, epsilon 0.7 ", "0.7, with SecureSD", "PAD"):
        assert title in output
    assert (output.count("speedup"), output.count("acceptance")) == (5, 4)


def test_bench_on_real_weights_checks_ids_against_transformers(models, tmp_path):
    (tmp_path / "prompts.txt").write_text("w4 w5\nw6\n")
    flags = [
        "--context=20",
        "--max-tokens=10",
        "--batches=2",
        "--batch-size=1",
        "--batch-size=2",
        "--transformers",
        "--profile",
    ]
    results = BenchResults.model_validate_json(
        invoke(app, "bench", *models, *flags, f"--prompts={tmp_path / 'prompts.txt'}", "--json")
    )
    assert not results.synthetic_acceptance
    assert [(run.name, run.batch_size, run.same_ids) for run in results.runs] == [
        ("target alone", 1, None),
        ("lossless", 1, True),
        ("transformers generate", 1, True),
        ("transformers assisted", 1, True),
        ("target alone", 2, None),
        ("lossless", 2, True),
    ]
    assert [step.name for step in results.steps] == ["draft step", "target step", "verify pass"] * 2
    assert [profile.batch_size for profile in results.profiles] == [1, 2]


def test_repository_pins_folders_and_limits(target, tmp_path, monkeypatch):
    monkeypatch.chdir(target)
    invoke(
        app,
        "repository",
        tmp_path,
        "--draft=.",
        "--target=.",
        "--min-strict-tokens=9",
        "--no-check",
    )
    config = (tmp_path / "speculator" / "config.pbtxt").read_text()
    assert f'key: "target" value {{ string_value: "{target}" }}' in config
    assert 'key: "min_strict_tokens" value { string_value: "9" }' in config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--max-batch-size=0"], "--max-batch-size: must be a whole number, at least 1"),
        (["generate", "hi", "--dtype=int8"], "--dtype: must be one of auto, float32"),
        (["generate", "hi", "-s", "epsilon"], "a setting is NAME=VALUE"),
        (["generate", "hi", "--verifier=mar"], "nearest is 'mars'"),
        (["generate", "hi", "--url=127.0.0.1:1", "--target=x"], "leave the model options out"),
        (["pivot", "label", "--task=password", "--out=x", "--shard=3/2"], "--shard must be i/n"),
    ],
)
def test_bad_arguments_are_refused_before_any_model_loads(arguments, message):
    with pytest.raises(DraftgateError, match=message):
        invoke(app, *arguments)


def test_without_the_engine_extra_the_command_names_it_and_shows_no_traceback():
    script = "import sys; sys.modules['torch'] = None; from draftgate.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "generate", "hi"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith(
        "error: torch is not installed. It comes with the 'engine' extra"
    )


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\x0d\\x9b\tb\n"
