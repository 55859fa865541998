import json
import signal
import socket
from pathlib import Path

import psutil
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from draftgate.base.errors import SetupError
from draftgate.base.options import Deployment, Limits, ModelOptions
from draftgate.serving.binary import triton_command
from draftgate.serving.launcher import Address
from draftgate.serving.repository import read_parameters, render, write_repository
from tests.support.triton import alive, eventually, serve_command, serving

ENDLESS = {"text_input": "a", "max_tokens": 40_000, "end_id": -1, "stream": True}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_serve_answers_its_own_example_drains_and_leaves_nothing_behind(ending, tmp_path):
    flags = ["--target=toy-target", "--drain-seconds=6"]
    flags += ["--verifiers=bild"] if ending == signal.SIGINT else []  # which excludes `bounded`
    with serve_command(*flags, cwd=tmp_path) as triton:
        launcher = triton.process
        assert (
            json.loads(triton.generate(triton.example)["receipt"])["synthetic_acceptance"] is True
        )
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) >= 3
        for process in (psutil.Process(launcher.pid), family[0]):
            listening = [
                each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"
            ]
            assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 3

        # One request ends within the drain. Under SIGTERM another outlasts it.
        streams = [triton.events(ENDLESS | {"timeout_s": 2})]
        streams += [triton.events(ENDLESS)] if ending == signal.SIGTERM else []
        for stream in streams:
            next(stream)
        launcher.send_signal(ending)
        assert list(streams[0])[-1]["finish_reason"] == "timeout"
        assert all(list(each)[-1]["finish_reason"] == "cancelled" for each in streams[1:])
        assert launcher.wait(60) == 0
    eventually(lambda: not any(map(alive, family)))
    assert not list(Path("/dev/shm").glob(f"draftgate_{launcher.pid}_*"))


def test_a_model_that_cannot_load_gives_its_own_reason(target):
    with (
        pytest.raises(SetupError, match=r"^--max-model-len 65 is more than"),
        serving(draft=target, target=target, max_model_len=65),
    ):
        pass


def test_a_busy_port_is_named():
    address = Address.on_free_ports()
    with (
        socket.create_server(("127.0.0.1", address.grpc_port)),
        pytest.raises(SetupError, match="--grpc-port"),
    ):
        address.check_free()


def test_a_tritonserver_on_path_is_preferred(tmp_path, monkeypatch):
    own = tmp_path / "tritonserver"
    own.touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert triton_command(tmp_path)[0] == [str(own)]


def test_the_committed_repository_is_the_default_one():
    folder = Path(__file__).parents[2] / "model_repository"
    for name, text in render(ModelOptions(), Limits(), Deployment()).items():
        assert (folder / name).read_text() == text, (
            "run: draftgate repository model_repository --force"
        )


def test_options_survive_config_pbtxt():
    options = ModelOptions(target='/models/a "b" \\ é\n', prefix_reuse=False, max_model_len=99)
    limits = Limits(min_strict_tokens=0, max_request_seconds=1.5)
    config = text_format.Parse(
        render(options, limits, Deployment())["speculator/config.pbtxt"], ModelConfig()
    )
    as_json = json_format.MessageToJson(
        config, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    assert read_parameters(as_json) == (options, limits)


def test_an_edited_repository_is_not_overwritten_unasked(tmp_path):
    write_repository(tmp_path, ModelOptions(), Limits(), Deployment())
    config = tmp_path / "speculator" / "config.pbtxt"
    config.write_text("edited")
    with pytest.raises(SetupError, match="--force"):
        write_repository(tmp_path, ModelOptions(), Limits(), Deployment())
    assert config.read_text() == "edited"


def test_a_free_port_is_kept_for_the_server_that_names_it():
    address = Address.on_free_ports()
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind((address.host, address.metrics_port))
    with address.listen("metrics") as listener:
        assert listener.getsockname()[1] == address.metrics_port
