"""What clients and the operator see when the engine's process is paused or killed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support.operated import CHAT, ENDLESS, PUBLIC, bearer, operated
from tests.support.triton import alive, eventually

CHATS = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(shared_models, tmp_path_factory):
    flags = ["--draft=none", f"--target={shared_models['target']}", "--kv-cache-tokens=200000"]
    with operated(tmp_path_factory.mktemp("outages"), *flags) as running:
        yield running
    assert running.triton.process.returncode == 0


def engines_process(server):
    family = filter(alive, psutil.Process(server.triton.process.pid).children(recursive=True))
    return next(each for each in family if "speculator" in " ".join(each.cmdline()))


@contextmanager
def paused(process, seconds):
    process.suspend()
    timer = threading.Timer(seconds, lambda: alive(process) and process.resume())
    timer.start()
    yield
    timer.join()


def statuses(server):
    urls = server.route("/health"), server.route("ready")
    return {server.http.get(url).status_code for url in urls}


def test_a_pause_during_a_probe_costs_no_request(server):
    engine, name = engines_process(server), "across-the-long-pause"
    request = {"text_input": "w4", "stream": True, "id": name} | ENDLESS
    with server.stream("generate_stream", request) as reply, ThreadPoolExecutor() as pool:
        lines = reply.iter_lines()
        next(lines)
        with paused(engine, 1.5):
            by_triton = pool.submit(server.post, "generate", {"health": True})
            assert statuses(server) == {200}
        assert by_triton.result().status_code == 200
        server.post("generate", {"id": name, "stop": True})
        assert any('"cancelled"' in each for each in lines)
    assert engines_process(server) == engine


def test_a_pause_that_triton_gives_up_on_is_named_and_serving_resumes(server):
    with paused(engines_process(server), 3):
        reply = server.post(CHATS, {"messages": CHAT, "max_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "unhealthy")
    eventually(lambda: "ready again" in server.stderr.read_text())
    said = server.stderr.read_text()
    assert "the process of speculator was paused" in said
    assert "for lack of memory" not in said
    eventually(lambda: statuses(server) == {200})
    assert server.receipt()["key"] == "public"


def test_when_it_is_killed_each_request_gets_an_error_and_a_line_and_serving_resumes(server):
    endless, known = ENDLESS | {"stream": True}, len(server.stderr.read_text())
    with (
        server.stream(CHATS, {"messages": CHAT} | endless) as by_openai,
        server.stream("generate_stream", {"text_input": "w4"} | endless) as by_http,
        server.triton.grpc(headers=bearer(PUBLIC)) as by_grpc,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.post, CHATS, {"messages": CHAT} | ENDLESS)
        by_grpc.send({"text_input": "w4"} | endless, request_id="by-grpc")
        eventually(lambda: server.triton.metric("running_requests") == 4)
        engines_process(server).kill()

        *_, last, done = filter(None, by_openai.iter_lines())
        assert (json.loads(last[5:])["error"]["code"], done) == ("unhealthy", "data: [DONE]")
        assert by_http.read().decode().strip().endswith('[unhealthy]"}')
        with pytest.raises(Exception, match=r"\[unhealthy\]"):
            by_grpc.until_finished()
        assert whole.result().status_code == 503
    assert statuses(server) == {503}
    refused = server.post(CHATS, {"messages": CHAT})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")

    replies = by_openai, by_http, whole.result()
    for name in ("by-grpc", *(each.headers["x-request-id"] for each in replies)):
        line = server.logged(name)
        assert (line["ending"], line["code"], line["key"]) == ("failed", "unhealthy", "public")
    assert server.logged(refused.headers["x-request-id"])["code"] == "unhealthy"

    eventually(lambda: statuses(server) == {200})
    assert "the process of speculator was" in server.stderr.read_text()[known:]
    short = {"messages": CHAT} | endless | {"max_tokens": 9}
    assert '"length"' in server.post(CHATS, short).text
    assert "Traceback" not in server.stderr.read_text()
