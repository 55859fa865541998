"""A real Triton whose engine goes wrong when a request asks it to, through its `cache_salt`.

A prompt that names a file is tokenized only when that file has gone.
"""

import json
from pathlib import Path

import httpx
import psutil
import pytest
from grpc import insecure_channel

from draftgate import Client, DraftgateError
from draftgate.serving import launcher
from tests.support.gate import gate_before
from tests.support.triton import eventually, serving

FAULTY_MODEL = """
import time

import torch

from draftgate.engine.core import Engine
from draftgate.serving.speculator import Speculator

run_round = Engine._round


def faulty_round(self, generations, *rest):
    for generation in generations:
        fault = generation.request.settings.cache_salt
        if fault == "stall":
            time.sleep(6)
        if fault == "oom":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if fault == "die":
            raise SystemExit
    run_round(self, generations, *rest)


Engine._round = faulty_round


class TritonPythonModel(Speculator):
    pass
"""
SLOW_PREPROCESS = """
import os
import time

from draftgate.serving.preprocess import Preprocess
from draftgate.text.prompts import PromptEncoder

encode = PromptEncoder.encode


def slow_encode(self, text_input, **rest):
    while os.path.exists(text_input.rstrip()):
        time.sleep(0.05)
    return encode(self, text_input.rstrip(), **rest)


PromptEncoder.encode = slow_encode


class TritonPythonModel(Preprocess):
    pass
"""
ENDLESS = {"max_tokens": 40_000, "end_id": -1}


@pytest.fixture(scope="module")
def triton():
    write = launcher.write_repository

    def with_faults(folder, *arguments):
        write(folder, *arguments)
        (folder / "speculator" / "1" / "model.py").write_text(FAULTY_MODEL)
        (folder / "preprocess" / "1" / "model.py").write_text(SLOW_PREPROCESS)

    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "write_repository", with_faults)
        with serving(
            target="toy-target", stall_seconds=3, kv_cache_tokens=50_000, flags=flags
        ) as running:
            yield running


@pytest.fixture
def client(triton):
    made = Client(triton.url)
    made.check_health()
    yield made
    assert made.generate("a", max_tokens=2, end_id=-1).finish_reason == "length"


def healthy(client):
    try:
        client.check_health()
    except DraftgateError:
        return False
    return True


def state(triton):
    with triton.open("repository/index", {}) as index:
        return next(each.get("state") for each in json.load(index) if each["name"] == "speculator")


def unload(triton):
    triton.open("repository/models/speculator/unload", {}).close()
    eventually(lambda: state(triton) == "UNAVAILABLE")


def load(triton):
    triton.open("repository/models/ensemble/load", {}).close()


def test_running_out_of_memory_fails_requests_and_in_the_end_the_probe_but_not_the_server(client):
    for _ in range(3):
        assert healthy(client)
        with pytest.raises(DraftgateError, match="out of memory"):
            client.generate("a", cache_salt="oom")
    assert not healthy(client)
    client.generate("a", max_tokens=1)
    assert healthy(client)


def test_a_stall_fails_the_probe_and_every_client_and_then_passes(client, triton):
    bystander = client.stream("a", **ENDLESS)
    next(bystander)
    for attempt in (
        lambda: client.generate("a", cache_salt="stall"),
        lambda: list(bystander),
        client.check_health,
    ):
        with pytest.raises(DraftgateError, match=r"unhealthy: .* one step for over 3 s"):
            attempt()
    eventually(lambda: healthy(client) and triton.idle())


def test_a_stall_fails_every_readiness_route_of_the_gate(client, triton):
    def readiness():
        paths = ["health", "models/ensemble", "models/speculator/versions/1"]
        urls = [f"{gate.url}/v2/{each}/ready" for each in paths]
        urls.append(gate.openai_url.replace("/v1", "/health"))
        return {
            *(httpx.get(url, trust_env=False).status_code == 200 for url in urls),
            stream.client.is_server_ready(),
            stream.client.is_model_ready("ensemble"),
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01",  # SERVING
        }

    with (
        gate_before(triton) as gate,
        gate.grpc() as stream,
        insecure_channel(f"127.0.0.1:{gate.address.grpc_port}") as channel,
    ):
        assert readiness() == {True}
        with pytest.raises(DraftgateError, match="one step for over"):
            client.generate("a", cache_salt="stall")
        assert readiness() == {False}
        assert httpx.get(f"{gate.url}/v2/health/live", trust_env=False).status_code == 200
        eventually(lambda: readiness() == {True})


def test_a_dead_thread_fails_the_probe_and_every_client_until_a_reload(client, triton):
    for attempt in (
        lambda: client.generate("a", cache_salt="die"),
        lambda: client.generate("a"),
        client.check_health,
    ):
        with pytest.raises(DraftgateError, match="unhealthy: the engine's thread has stopped"):
            attempt()
    with triton.open("health/ready") as response:
        assert response.status == 200  # which is why it is not the probe
    unload(triton)
    load(triton)


def test_unloading_after_every_kind_of_stream_and_with_one_in_flight(client, triton):
    list(client.stream("a", max_tokens=9))
    with pytest.raises(DraftgateError):
        list(client.stream("a", cache_salt="oom"))
    cancelled = client.stream("a", **ENDLESS)
    next(cancelled)
    cancelled.close()
    in_flight = client.stream("a", timeout_s=3, **ENDLESS)
    next(in_flight)
    unload(triton)
    assert list(in_flight)[-1].finish_reason in ("timeout", "cancelled")
    load(triton)


def test_a_long_prompt_holds_up_neither_the_probe_nor_a_short_one_and_can_be_stopped(
    client, triton, tmp_path
):
    blocker, name = tmp_path / "blocker", "a-long-prompts-request"
    blocker.touch()
    with triton.grpc() as grpc:
        grpc.send({"text_input": str(blocker).ljust(20_000), **ENDLESS}, request_id=name)
        grpc.send({"stop": True}, request_id=name)
        grpc.send({"text_input": "a", "max_tokens": 1}, request_id="short")
        assert grpc.receive().get_response().id == "short"
        client.check_health()
        blocker.unlink()
        assert [grpc.receive().as_numpy("finish_reason").item() for _ in range(2)] == [
            b"cancelled"
        ] * 2


def test_memory_stops_growing_over_a_thousand_requests(client, triton):
    def wave(number):
        with triton.grpc() as grpc:
            for index in range(100):
                name, request = (
                    f"wave-{number:04}-request-{index}",
                    {"text_input": f"{index}", "stream": index % 2 == 0},
                )
                request |= {0: ENDLESS, 1: {"top_p": 2.0}}.get(index % 10, {"max_tokens": 4})
                grpc.send(request, request_id=name)
                if index % 10 == 0:
                    grpc.send({"stop": True}, request_id=name)
            ends = []
            while len(ends) < 110:
                reply = grpc.receive()
                reason = (
                    "refused" if isinstance(reply, Exception) else reply.as_numpy("finish_reason")
                )
                ends += (
                    []
                    if reason is None
                    else [reason if isinstance(reason, str) else reason.item().decode()]
                )
        assert (ends.count("refused"), ends.count("cancelled")) == (10, 20)
        server = psutil.Process(triton.process.pid)
        shared = Path("/dev/shm").glob(f"draftgate_*_{triton.address.http_port}_*")
        resident = sum(each.memory_info().rss for each in (server, *server.children()))
        return resident / 2**20, sum(path.stat().st_size for path in shared) / 2**20

    sizes = [wave(number) for number in range(10)]
    eventually(triton.idle)
    (resident_before, shared_before), (resident, shared) = sizes[3], sizes[-1]
    assert resident < resident_before + 24
    assert 0 < shared <= min(64, shared_before + 1)
