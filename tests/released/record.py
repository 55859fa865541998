"""Writes a release's files and snapshots: python -m tests.released.record NEW_FOLDER

Run it with that release installed, since Triton's Python ignores PYTHONPATH. It writes only the
formats that have grown since the first release, whose folder has the others.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import draftgate
from draftgate.cli import app
from tests.released import surface, usage
from tests.released.stored import RELEASE
from tests.released.usage import TOY_FLAGS, local_outcomes
from tests.support.commands import invoke
from tests.support.triton import eventually, serve_command

KEYS = f"""\
[keys]
public = "{usage.PUBLIC["api_key"]}"
batch-tool = ["first-0123456789abcdef", "{usage.TOOL["api_key"]}"]
"""
KEYED_POLICY = """\
version = 1
strict_count = "decisions"
strict_tool_calls = false
verifiers = ["lossless", "bounded"]
forbidden = ["steering"]
max_requests = 16
seed_salt = "not a secret"

[defaults]
temperature = 0.1
chat_template_kwargs = { enable_thinking = false }

[presets.fast]
verifier = "bounded"

[bounds.bounded]
budget = { max = 2 }

[keys.batch-tool]
min_strict_tokens = 1
strict_count = "tokens"
verifiers = ["lossless", "lossy"]
max_requests_per_minute = 1
defaults = { verifier = "lossy", epsilon = 0.4 }
bounds.lossy.epsilon = { max = 0.5 }
"""
LOGGED_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is the tide in at Brest?"},
]
LOGGED_TOOLS = [{"type": "function", "function": {"name": "tide"}}]
LOGGED_TEXT = "The capital of France is"


def write_files(release, scratch):
    (release / "policies").mkdir()
    (release / "policies" / "keyed.toml").write_text(KEYED_POLICY)
    (release / "keys.toml").write_text(KEYS)

    head = f"--out={release / 'head.safetensors'}"
    invoke(app, "pivot", "train", RELEASE / "labels", head, f"--plot={scratch / 'roc.png'}")

    flags = ["--security=password-test", f"--utility=traffic={RELEASE / 'questions.jsonl'}"]
    flags += ["--security-loss=1", "--utility-loss=1", "--strict-tokens=1", "--prompts=12"]
    flags += ["--users=0", f"--policy={release / 'policies' / 'calibrated.toml'}"]
    flags += [*usage.study_flags(release, scratch / "calibration"), "--temperature=0"]
    invoke(app, "calibrate", *flags)


def write_request_log(release, scratch):
    """A chat with tools, a text, and a refusal."""
    log = scratch / "requests.jsonl"
    flags = [f"--keys={release / 'keys.toml'}", f"--request-log={log}", "--log-text"]
    with serve_command(*TOY_FLAGS, *flags) as triton:
        client = draftgate.Client(triton.url, **usage.PUBLIC)
        client.generate(LOGGED_CHAT, tools=LOGGED_TOOLS, max_tokens=4)
        client.generate(LOGGED_TEXT, max_tokens=4)
        triton.generate({"text_input": "No key"})
        eventually(lambda: log.read_text().count("\n") == 3)
    shutil.copyfile(log, release / log.name)


def write_snapshots(release, scratch):
    policies, head = release / "policies", release / "head.safetensors"
    invoke(app, "repository", scratch / "repository", *TOY_FLAGS)
    keyed = {"policy": policies / "keyed.toml", "keys": release / "keys.toml"}
    snapshots = {
        "commands": surface.commands(),
        "recipes": surface.recipes(),
        "python": surface.python(),
        "tensors": surface.tensors(scratch / "repository"),
        "parameters": surface.parameters(),
        "edges": surface.edges(),
        "generate": usage.generate_json(),
        "requests": local_outcomes(usage.REQUESTS, min_strict_tokens=0),
        "pad": local_outcomes(usage.PAD_REQUESTS, min_strict_tokens=0, pivot_head=head),
        "keyed": local_outcomes(usage.KEYED_REQUESTS, **keyed),
        "calibrated": local_outcomes(
            usage.CALIBRATED_REQUESTS, policy=policies / "calibrated.toml"
        ),
    }
    (release / "snapshots").mkdir()
    for name, content in snapshots.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (release / "snapshots" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    release.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for write in (write_files, write_request_log, write_snapshots):
            write(release, Path(scratch))
