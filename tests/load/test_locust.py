"""Plain `locust -f`, against mocks that keep to a script."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from draftgate_load.sample import Sample, measure

LOCUST = [
    sys.executable,
    "-m",
    "locust",
    "-f",
    str(Path(__file__).parents[2] / "loadtest" / "locustfile.py"),
]
CHUNK = {"text_output": "x", "num_output_tokens": 4}
LAST = CHUNK | {
    "finish_reason": "length",
    "total_draft_tokens": 50,
    "total_accepted_draft_tokens": 30,
    "receipt": '{"rounds": 10}',
}
TEN_EVENTS = [(0.2, CHUNK), *[(0.1, CHUNK)] * 8, (0.1, LAST)]


@pytest.fixture
def mock():
    """An HTTP server whose `script(body)` gives (pause, event) pairs. It keeps the `bodies`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            (server.stops if body.get("stop") else server.bodies).append(body)
            self.send_response(200)
            self.end_headers()
            for pause, event in [] if body.get("stop") else server.script(body):
                time.sleep(pause)
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.stops, server.script = [], [], lambda body: [(0, LAST)]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def locust(folder, host, *flags):
    """Returns the finished process and its samples."""
    shared = ["--headless", f"--host={host}", "--spawn-rate=100", "--samples=samples.jsonl"]
    result = subprocess.run(
        [*LOCUST, *shared, *flags], cwd=folder, capture_output=True, text=True, timeout=90
    )
    assert "Traceback" not in result.stderr, result.stderr
    path = folder / "samples.jsonl"
    samples = (
        list(map(Sample.model_validate_json, path.read_text().splitlines()))
        if path.exists()
        else []
    )
    return result, samples


def table(folder, *arguments):
    """Those, and Locust's own rows by (type, name)."""
    result, samples = locust(folder, *arguments, "--json")
    return result, samples, {(row["method"], row["name"]): row for row in json.loads(result.stdout)}


def test_the_arithmetic_of_one_stream():
    now = 0

    def events():
        nonlocal now
        for pause, event in TEN_EVENTS:
            now += pause
            yield event | {"receipt": {"rounds": 10}}

    sample = measure("x", events(), lambda: now)
    assert (sample.ttft_ms, sample.latency_ms, sample.tpot_ms) == pytest.approx(
        (200, 1100, 900 / 39)
    )
    assert (sample.tokens, sample.drafted, sample.accepted, sample.error) == (40, 50, 30, None)


def test_ten_events_of_four_tokens_are_one_request_of_forty(mock, tmp_path):
    mock.script = lambda body: TEN_EVENTS
    result, (sample,), rows = table(tmp_path, mock.url, "--users=1", "--requests-per-user=1")
    assert result.returncode == 0
    # No upper bounds but each other: a client that buffered the stream would see both at once.
    assert 200 <= sample.ttft_ms < sample.latency_ms - 300
    assert sample.latency_ms >= 1100
    row = rows["http", "lossless"]
    assert (row["num_requests"], row["total_content_length"], row["max_response_time"]) == (
        1,
        40,
        sample.latency_ms,
    )
    assert rows["ttft", "lossless"]["max_response_time"] == sample.ttft_ms


def test_what_counts_as_a_failure(mock, tmp_path):
    scripts = iter(
        [
            [(0, CHUNK), (0, {"error": "the engine failed"})],
            [(0, CHUNK)],
            [(0, LAST | {"finish_reason": "timeout"})],
            [(0, {"hello": 1})],
            [(0, CHUNK), (60, LAST)],
            [(0, LAST)],
        ]
    )
    mock.script, mock.block_on_close = lambda body: next(scripts), False
    result, samples, rows = table(
        tmp_path, mock.url, "--users=1", "--requests-per-user=6", "--request-timeout=3"
    )
    causes = [
        "the engine failed",
        "before its last response",
        "cut short: timeout",
        "not a draftgate",
        "within 3 s",
    ]
    assert all(cause in sample.error for cause, sample in zip(causes, samples[:5], strict=True))
    assert (result.returncode, samples[5].error, rows["http", "lossless"]["num_failures"]) == (
        1,
        None,
        5,
    )
    assert mock.bodies[4]["id"] in [body["id"] for body in mock.stops]


def test_poisson_arrivals_do_not_wait_for_answers(mock, tmp_path):
    together = threading.Barrier(5, timeout=30)
    mock.script = lambda body: [(0 * together.wait(), LAST)]
    _, samples = locust(
        tmp_path, mock.url, "--users=1", "--arrival-rate=50", "--requests-per-user=5"
    )
    assert [sample.error for sample in samples] == [None] * 5


def test_a_master_with_two_workers_and_a_weighted_mix(mock, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "prompts.csv").write_text("question\none\ntwo\n")
    worker = [*LOCUST, "--worker", "--master-host=127.0.0.1", f"--master-port={port}"]
    workers = [subprocess.Popen(worker, cwd=tmp_path) for _ in range(2)]
    try:
        master = [
            "--master",
            f"--master-bind-port={port}",
            "--expect-workers=2",
        ]
        load = [
            "--users=4",
            "--requests-per-user=25",
            "--verifier=4*target + lossy:epsilon=0.5,k=3",
        ]
        result, samples, rows = table(
            tmp_path, mock.url, *master, *load, "--prompts=prompts.csv", "--raw", "--max-tokens=7"
        )
        assert [each.wait(30) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()
    assert (result.returncode, len(samples)) == (0, 100)
    lossy = [body for body in mock.bodies if body.get("epsilon") == "0.5"]
    assert 8 < len(lossy) == rows["http", "lossy:epsilon=0.5,k=3"]["num_requests"] < 35
    assert rows["ttft", "target"]["num_requests"] == 100 - len(lossy)
    assert {(body["text_input"], body["max_tokens"]) for body in mock.bodies} == {
        ("one", 7),
        ("two", 7),
    }
    assert len({body["cache_salt"].partition("-")[0] for body in mock.bodies}) == 2
    assert len({(body["cache_salt"], body["text_input"]) for body in mock.bodies}) == 100


def test_locusts_own_ports_are_on_loopback_unless_told_otherwise():
    program = (
        "import draftgate_load.users, locust.argument_parser as arguments\n"
        "options = arguments.get_parser().parse_args(['--master-bind-host=127.0.0.2'])\n"
        "print(options.web_host, options.master_bind_host)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"127.0.0.1 127.0.0.2\n"


def test_a_bad_option_ends_the_run_with_its_cause(mock, tmp_path):
    result, _ = locust(tmp_path, mock.url, "--users=1", "--prompts=absent.txt")
    assert result.returncode == 2
    assert "cannot read absent.txt" in result.stderr
    assert not mock.bodies


class TenAtOnce(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Answers only once ten streams are open together, and then never again."""

    def __init__(self):
        self.together = threading.Barrier(10, timeout=30)
        self.asked, self.stopped = [], []

    def ModelStreamInfer(self, requests, context):
        request = next(requests)
        stop = any(tensor.name == "stop" for tensor in request.inputs)
        (self.stopped if stop else self.asked).append(request.id)
        if not stop:
            if self.asked.index(request.id) >= 10:
                next(requests, None)  # until the client gives up
                return
            self.together.wait()
        response = service_pb2.ModelInferResponse()
        for name, value in LAST.items():
            text = isinstance(value, str)
            response.outputs.add(name=name, datatype="BYTES" if text else "INT32", shape=[1])
            raw = (
                serialize_byte_tensor(np.array([value], object)).item()
                if text
                else np.int32(value).tobytes()
            )
            response.raw_output_contents.append(raw)
        yield service_pb2.ModelStreamInferResponse(infer_response=response)


def test_ten_grpc_users_stream_at_once_and_the_run_ends_with_requests_in_flight(tmp_path):
    servicer, server = TenAtOnce(), grpc.server(ThreadPoolExecutor(40))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        result, samples = locust(
            tmp_path, f"127.0.0.1:{port}", "--protocol=grpc", "--users=10", "--run-time=8"
        )
    finally:
        server.stop(0)
    assert result.returncode == 0
    assert [(sample.error, sample.tokens) for sample in samples] == [(None, 4)] * 10
    assert sorted(servicer.stopped) == sorted(servicer.asked[10:])
    assert len(servicer.stopped) == 10
