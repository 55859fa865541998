"""Writes a release's files and snapshots: python -m tests.released.record NEW_FOLDER

Run it with that release installed, since Triton's Python ignores PYTHONPATH.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from draftgate.cli import app
from tests.released import surface, usage
from tests.released.serve import serving_repository
from tests.released.usage import OWN_TASK, TOY_FLAGS, local_outcomes
from tests.support import tiny
from tests.support.commands import invoke

POLICY = """\
version = 1
min_strict_tokens = 2
verifiers = ["lossless", "lossy", "fsd"]
rearm_on = ["Action:"]
seed_salt = "not a secret"

[defaults]
verifier = "fsd"
threshold = 0.2
temperature = 0.1

[presets.fast]
verifier = "lossy"
epsilon = 0.4

[bounds]
temperature = { min = 0.05, max = 1.5 }
num_draft_tokens = { max = 4 }
max_tokens = { max = 32 }
strict_tokens = { max = 8 }
gamma = { max = 4 }
schedule = ["step", "power"]

[bounds.lossy]
epsilon = { max = 0.5 }

[bounds.fsd]
divergence = ["js"]
"""


def write_inputs(release, scratch):
    questions = (json.dumps({"question": f"What is {number}?"}) for number in range(12))
    (release / "questions.jsonl").write_text("\n".join(questions) + "\n")
    (release / "policies").mkdir()
    (release / "policies" / "written.toml").write_text(POLICY)
    small = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    for family in surface.FAMILIES:
        tiny.save_model(scratch / family, family, **small)
        (release / "checkpoints" / family).mkdir(parents=True)
        for name in ("config.json", "model.safetensors"):
            shutil.copy(scratch / family / name, release / "checkpoints" / family)


def write_files(release, scratch):
    usage.label(release, release / "labels")
    head = f"--out={release / 'head.safetensors'}"
    invoke(app, "pivot", "train", release / "labels", head, f"--plot={scratch / 'roc.png'}")

    usage.evaluate(release, scratch / "eval")
    shutil.copytree(
        scratch / "eval", release / "eval", ignore=shutil.ignore_patterns("*.png", "*.html")
    )
    flags = ["--security=password-test", f"--utility={OWN_TASK}={release / 'questions.jsonl'}"]
    flags += ["--security-loss=1", "--utility-loss=1", "--strict-tokens=1", "--prompts=12"]
    flags += [f"--policy={release / 'policies' / 'calibrated.toml'}"]
    invoke(app, "calibrate", *flags, *usage.study_flags(release, scratch / "calibration"))

    flags = ["--runtime=onnx", "--max-model-len=128", "--max-batch-size=2"]
    invoke(surface.build_app, *TOY_FLAGS, *flags, f"--out={release / 'engines'}")
    (release / "engines" / ".lock").unlink()

    flags = ["--json", "--profile", "--batches=1", "--max-tokens=8", "--context=30"]
    (release / "bench.json").write_text(invoke(app, "bench", *TOY_FLAGS, *flags))

    # In a process of its own, since the results hold its command line.
    flags = ["--users=1,2", "--requests=2", "--max-tokens=4", "--max-model-len=512"]
    flags += ["--slo=ttft_p95=60s", "--out=load"]
    load = [sys.executable, "-m", "draftgate_load", *TOY_FLAGS, *flags]
    subprocess.run(load, cwd=scratch, check=True)
    shutil.copytree(
        scratch / "load", release / "load", ignore=shutil.ignore_patterns("*.png", "*.html")
    )

    flags = ["--min-strict-tokens=2", "--max-batch-size=2", "--max-model-len=128"]
    invoke(app, "repository", release / "repository", *TOY_FLAGS, *flags)


def write_snapshots(release):
    policies, head = release / "policies", release / "head.safetensors"
    snapshots = {
        "commands": surface.commands(),
        "recipes": surface.recipes(),
        "python": surface.python(),
        "tensors": surface.tensors(release / "repository"),
        "parameters": surface.parameters(),
        "edges": surface.edges(),
        "fingerprints": surface.fingerprints(release),
        "generate": usage.generate_json(),
        "requests": local_outcomes(usage.REQUESTS, min_strict_tokens=0),
        "pad": local_outcomes(usage.PAD_REQUESTS, min_strict_tokens=0, pivot_head=head),
        "written": local_outcomes(usage.POLICY_REQUESTS, policy=policies / "written.toml"),
        "calibrated": local_outcomes(
            usage.CALIBRATED_REQUESTS, policy=policies / "calibrated.toml"
        ),
    }
    with serving_repository(release / "repository") as triton:
        snapshots["triton"] = usage.through_triton(triton)
        snapshots["openai"] = usage.through_openai(triton.openai_port)
        snapshots["metrics"] = usage.metrics(triton)
    (release / "snapshots").mkdir()
    for name, content in snapshots.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (release / "snapshots" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    release.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(release, Path(scratch))
        write_files(release, Path(scratch))
    write_snapshots(release)
