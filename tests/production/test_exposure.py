"""What `serve` and `openai` will not expose unless they are told to. No port here leaves loopback."""

import importlib.util
import os
import subprocess
import sys

import httpx
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from draftgate.base.errors import SetupError
from draftgate.cli import app
from draftgate.gate.options import PortOptions
from draftgate.serving.launcher import Address
from tests.support.commands import invoke
from tests.support.operated import KEYS, PUBLIC
from tests.support.triton import PATIENCE, serve_command

# `draftgate`, but taking loopback for a public interface.
AS_IF_PUBLIC = """
from draftgate.cli import main
from draftgate.gate import options
options._is_loopback = lambda host: False
main()
"""


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("DRAFTGATE_API_KEY", raising=False)


@pytest.mark.parametrize(
    "flags",
    [
        ["--host=0.0.0.0"],
        ["--host=::", "--direct"],
        ["--openai-port=9000", "--openai-host=0.0.0.0"],
    ],
)
def test_with_no_key_serve_stays_on_loopback(flags):
    with pytest.raises(SetupError, match=r"host \S+ reaches beyond.*--allow-anonymous"):
        invoke(app, "serve", "--target=toy-target", *flags)


@pytest.mark.parametrize(
    ("host", "needs_key"),
    [("127.0.0.1", False), ("127.8.0.1", False), ("::1", False), ("0", True), ("", True)],
)
def test_which_interfaces_need_a_key(host, needs_key):
    assert PortOptions().needs_key(host) == needs_key
    assert not PortOptions(allow_anonymous=True).needs_key(host)


@pytest.mark.parametrize(
    ("flags", "key", "starts"),
    [([], "", False), (["--allow-anonymous"], "", True), ([], "k", True)],
)
def test_the_openai_command_has_the_same_rule(shared_server, flags, key, starts):
    command = [sys.executable, "-c", AS_IF_PUBLIC, "openai", "--port-processes=1", *flags]
    command += [f"--url=127.0.0.1:{shared_server.address.grpc_port}"]
    command += [f"--port={Address.on_free_ports().http_port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"DRAFTGATE_API_KEY": key}, **pipes) as front:
        said = front.stdout.readline()
        front.terminate()
    assert ("Ready" if starts else "--allow-anonymous") in said


@pytest.mark.parametrize("module", ["uvicorn", "uvloop", "starlette"])
def test_without_the_gates_libraries_serve_does_not_start(module, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == module else find(name)
    )
    ports = [f"--{name.replace('_', '-')}={value}" for name, value in Address.on_free_ports()]
    with pytest.raises(SetupError, match=rf"{module} is not.*draftgate\[openai\].*--direct"):
        invoke(app, "serve", "--target=toy-target", *ports)


def test_direct_with_keys_closes_the_routes_that_cannot_ask_for_one(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    flags = "--target=toy-target", "--direct", f"--keys={tmp_path / 'keys.toml'}"
    with (
        serve_command(*flags) as triton,
        httpx.Client(base_url=f"{triton.url}/v2", trust_env=False, timeout=PATIENCE) as http,
        grpc.InferenceServerClient(f"127.0.0.1:{triton.address.grpc_port}") as client,
    ):
        read = "models/speculator", "models/speculator/config", "models/stats", "trace/setting"
        replies = [*map(http.get, read), http.get("systemsharedmemory/status")]
        replies += [http.post(path, json={}) for path in ("logging", "repository/index")]
        assert {each.status_code for each in replies} == {403}
        for call in (client.get_log_settings, client.get_inference_statistics):
            with pytest.raises(InferenceServerException, match="restricted"):
                call()
        assert http.get("health/ready").status_code == 200
        request = {"text_input": "a", "max_tokens": 1}
        assert "invalid_api_key" in triton.generate(request)["error"]
        assert triton.generate(request | {"api_key": PUBLIC})["finish_reason"] == "length"
