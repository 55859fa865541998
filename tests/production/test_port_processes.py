"""`serve` with two port processes and the environment's key, and the benchmark of its ports."""

import itertools
import os
import urllib.error
import urllib.request

import grpc
import httpx
import psutil
import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest

from draftgate.base.errors import ServerError
from draftgate.bench.ports import measure_ports
from draftgate.cli.bench_tables import show_ports
from draftgate.serving.launcher import Address
from tests.support.operated import bearer
from tests.support.triton import PATIENCE, alive, eventually, serve_command

KEY = "secret"
STREAM = {"max_tokens": 20, "end_id": -1, "stream": True, "num_draft_tokens": 0}


@pytest.fixture(scope="module")
def server():
    port = Address.on_free_ports().http_port
    flags = ["--target=toy-target", "--port-processes=2", f"--openai-port={port}"]
    flags.append("--client-timeout-seconds=2")
    with serve_command(*flags, env=os.environ | {"DRAFTGATE_API_KEY": KEY}) as running:
        running.openai_port = port
        yield running
        family = psutil.Process(running.process.pid).children(recursive=True)
    assert running.process.returncode == 0
    eventually(lambda: not any(map(alive, family)))


def others(server):
    children = filter(alive, psutil.Process(server.process.pid).children())
    return [each for each in children if "spawn_main" in " ".join(each.cmdline())]


def streamed_tokens(server):
    return sum(
        each["num_output_tokens"]
        for each in server.events(STREAM | {"text_input": "a", "api_key": KEY})
    )


def test_either_process_serves_alone_and_a_dead_one_is_replaced(server):
    (second,) = others(server)
    for paused in (psutil.Process(server.process.pid), second):
        paused.suspend()
        try:
            assert streamed_tokens(server) == 20
        finally:
            paused.resume()
    listening = {each.laddr.port for each in second.net_connections() if each.status == "LISTEN"}
    assert listening == {server.openai_port, *server.address.model_dump(exclude={"host"}).values()}
    second.kill()
    eventually(lambda: others(server) not in ([], [second]))
    assert streamed_tokens(server) == 20


@pytest.mark.parametrize("secret", [None, "wrong"])
def test_the_environments_key_guards_every_port_that_generates(server, secret):
    key = {"api_key": secret} if secret else {}
    stop = {"stop": True, "id": "someone-elses-request"}
    for model, request in (
        ("ensemble", {"text_input": "a"}),
        ("speculator", {"input_ids": [4]}),
        ("speculator", stop),
    ):
        assert "[invalid_api_key]" in server.generate(request | key, model)["error"]
    with server.grpc(headers=bearer(secret)) as stream:
        stream.send({"text_input": "a"})
        assert "[invalid_api_key]" in str(stream.receive())
    with httpx.Client(trust_env=False, headers=bearer(secret)) as http:
        assert "[invalid_api_key]" in http.get(f"{server.url}/v2/models/speculator/config").text
        assert http.get(f"http://127.0.0.1:{server.openai_port}/v1/models").status_code == 401
        assert http.get(f"{server.url}/v2/health/ready").status_code == 200


def test_a_grpc_stream_that_shows_no_key_is_closed_even_if_it_floods(server):
    prompt = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1]}
    message = ModelInferRequest(
        model_name="ensemble", inputs=[prompt], raw_input_contents=[b"\1\0\0\0a"]
    )
    target = server.address.authority(server.address.grpc_port)
    with (
        server.grpc() as silent,
        grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        flood = call(itertools.repeat(message.SerializeToString()), timeout=PATIENCE)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(flood)
        assert silent.receive().status() == "StatusCode.UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("route", "secret", "status"), [(0, KEY, 413), (1, KEY, 413), (1, "", 401)]
)
def test_a_20_mb_body_that_is_sent_whole_gets_its_refusal(server, route, secret, status):
    url = (
        f"{server.url}/v2/models/ensemble/generate",
        f"http://127.0.0.1:{server.openai_port}/v1/completions",
    )[route]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(urllib.request.Request(url, bytes(20_000_000), bearer(secret)), None, PATIENCE)
    with refusal.value:
        assert refusal.value.status == status


def test_the_benchmark_measures_every_route(server, monkeypatch, capsys):
    def measure():
        return measure_ports(
            server.process.pid, server.address, server.openai_port, 3, tokens=16, seconds=0.3
        )

    with pytest.raises(ServerError, match="invalid_api_key"):
        measure()
    monkeypatch.setenv("DRAFTGATE_API_KEY", KEY)
    costs = measure()
    assert [each.route for each in costs] == ["http", "grpc", "openai"]
    assert all(1 <= each.tokens_per_chunk <= 16 and each.tokens_per_second > 0 for each in costs)
    for part in ("ports", "triton", "models"):
        assert sum(getattr(each.request, part) for each in costs) > 0
    show_ports(costs)
    assert "openai" in capsys.readouterr().out
