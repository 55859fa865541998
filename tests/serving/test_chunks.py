"""Chunks that skip Triton reach clients as Triton's own would, and in order."""

import asyncio
import json
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput
from tritonclient.grpc.service_pb2 import ModelInferRequest

from draftgate.gate.grpc_stream import InferStream
from draftgate.gate.upstream import MAX_AHEAD, Upstream
from draftgate.serving import client
from draftgate.serving.chunks import Chunk, ChunkReader, ChunkWriter
from draftgate.serving.grpc_messages import read_result
from draftgate.serving.messages import Envelope, encode
from tests.support.gate import gate_before
from tests.support.triton import PATIENCE, as_list, eventually, text_of

REQUEST = {"text_input": "w4 w5", "max_tokens": 200, "end_id": -1, "stream": True}
REQUEST |= {"num_draft_tokens": 2, "return_log_probs": True}
LISTS = {"top_logprobs": 2, "return_events": True}
ENDLESS = {"text_input": "w4", "max_tokens": 45_000, "end_id": -1, "stream": True}


@pytest.fixture(scope="module")
def gate(shared_server):
    with gate_before(shared_server, client_timeout_seconds=2) as running:
        yield running


def test_an_http_stream_has_tritons_fields_and_adds_up_to_the_same_answer(triton, gate):
    request = REQUEST | LISTS | {"id": "é"}
    ours, tritons = (list(each.events(request)) for each in (gate, triton))
    assert len(ours) > 1
    unpromised = {"sequence_id", "sequence_start", "sequence_end"}
    assert ours[0].keys() == tritons[0].keys() - unpromised
    for name in ("id", "model_name", "model_version", "batch_index", "num_input_tokens"):
        assert ours[0][name] == tritons[0][name]
    for each in ours:
        assert isinstance(each["output_ids"], list) == (each["num_output_tokens"] != 1)

    ours, tritons = (client.merged(list(client.stream(at.url, request))) for at in (gate, triton))
    for name in ("text_output", "output_ids"):
        assert ours[name] == tritons[name]
    assert ours["output_log_probs"] == pytest.approx(tritons["output_log_probs"], abs=1e-4)
    assert [each["id"] for each in ours["receipt"]["logprobs"]] == tritons["output_ids"]


@pytest.mark.parametrize("outputs", [None, ["text_output", "finish_reason"]])
def test_a_grpc_stream_has_tritons_tensors(triton, gate, outputs):
    def answer(server):
        wanted = outputs and list(map(InferRequestedOutput, outputs))
        with server.grpc() as stream:
            stream.send(REQUEST, parameters=LISTS, request_id="name", outputs=wanted)
            return stream.until_finished()

    def form(result):
        response = result.get_response()
        tensors = {each.name: (each.datatype, len(each.shape)) for each in response.outputs}
        final = response.parameters["triton_final_response"].bool_param
        return response.model_name, response.model_version, response.id, final, tensors

    ours, tritons = answer(gate), answer(triton)
    assert "sequence_id" not in ours[0].get_response().parameters  # so it came by the channel
    assert (form(ours[0]), text_of(ours)) == (form(tritons[0]), text_of(tritons))
    if not outputs:
        for name in ("output_ids", "output_log_probs"):
            joined = [
                np.concatenate([each.as_numpy(name) for each in results], axis=-1)
                for results in (ours, tritons)
            ]
            np.testing.assert_allclose(*joined, atol=1e-4)
        assert read_result(ours[0])["receipt"].keys() == {"events", "logprobs"}


def test_each_answer_is_whole_before_its_last_response_comes(triton, gate):
    def counts(length):
        tokens, request = [0, 0], REQUEST | {"max_tokens": length, "num_return_sequences": 2}
        for event in gate.events(request):
            tokens[event["sequence_index"]] += len(as_list(event["output_ids"]))
            assert ("finish_reason" in event) == (tokens[event["sequence_index"]] == length)
        return tokens

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(counts, range(1, 30))) == [[each] * 2 for each in range(1, 30)]


def test_a_request_id_too_long_to_repeat_in_every_chunk_is_refused(gate):
    assert "id: must have at most 1024" in gate.generate(REQUEST | {"id": "x" * 1025})["error"]
    with gate.grpc() as stream:
        stream.send(REQUEST, request_id="x" * 1025)
        assert "id: must have at most 1024" in str(stream.receive())


def test_a_gate_on_another_machine_is_answered_through_triton(triton):
    unheard = {"gate_envelope": encode(Envelope(call_id="t", channel="0" * 32))}
    events = list(triton.events(REQUEST | unheard))
    assert sum(each["num_output_tokens"] for each in events) == REQUEST["max_tokens"]


def test_a_stream_whose_gate_has_gone_ends_with_an_error_and_stops(triton):
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(f"\0draftgate-chunks-{'1' * 32}")
        listener.listen()
        request = ENDLESS | {"gate_envelope": encode(Envelope(call_id="t", channel="1" * 32))}
        reply = pool.submit(
            httpx.post,
            f"{triton.url}/v2/models/ensemble/generate_stream",
            json=request,
            trust_env=False,
        )
        listener.accept()[0].close()
        assert "the gate did not take the stream's chunks" in reply.result().text


def test_messages_of_any_size_are_all_delivered_by_catching_up():
    chunks = [Chunk("t", "", {"text_output": "é" * size}) for size in (1, 2_000_000, 0, 70_000)]

    async def passed():
        delivered = []
        reader = ChunkReader(delivered.append)
        writer = ChunkWriter(reader.name)
        await asyncio.to_thread(writer.write, chunks[:2])
        for each in chunks[2:]:
            reader.catch_up()
            writer.write([each])
        reader.catch_up()
        writer.close()
        reader.close()
        return delivered

    assert asyncio.run(passed()) == chunks


def test_a_grpc_client_that_stops_reading_loses_its_stream_and_its_generation(triton, gate):
    message = ModelInferRequest(model_name="speculator")
    message.inputs.add(name="input_ids", datatype="INT32", shape=[1, 1]).contents.int_contents[
        :
    ] = [4]
    for name, value in {"max_tokens": 45_000, "end_id": -1, "top_logprobs": 20}.items():
        message.parameters[name].int64_param = value
    message.parameters["stream"].bool_param = True
    before = triton.metric("requests_total", "cancelled")
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(gate.address.authority(gate.address.grpc_port), options) as channel:
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        responses = call(iter([message.SerializeToString()]), timeout=PATIENCE)
        next(responses)
        eventually(lambda: triton.metric("requests_total", "cancelled") == before + 1)
        with pytest.raises(grpc.RpcError, match="read nothing for 2 s"):
            list(responses)


def test_an_http_client_that_stops_reading_loses_its_generation(triton, gate):
    before, body = triton.metric("requests_total", "cancelled"), json.dumps(ENDLESS | LISTS)
    head = f"POST /v2/models/ensemble/generate_stream HTTP/1.1\r\ncontent-length: {len(body)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", gate.address.http_port))
        connection.sendall(f"{head}\r\nhost: test\r\n\r\n{body}".encode())
        eventually(lambda: triton.metric("requests_total", "cancelled") == before + 1)


def test_a_grpc_connection_that_never_speaks_is_closed_but_an_idle_stream_stays(triton, gate):
    with (
        gate.grpc() as stream,
        socket.create_connection(("127.0.0.1", gate.address.grpc_port)) as mute,
    ):
        mute.settimeout(PATIENCE)
        while mute.recv(4096):
            pass
        stream.send({"text_input": "w4", "max_tokens": 1})
        assert len(stream.until_finished()) == 1


def test_a_grpc_stream_puts_only_a_few_requests_in_tritons_queues_at_a_time(gate, monkeypatch):
    async def blocked(upstream):
        await asyncio.to_thread(released.wait, PATIENCE)

    released, probe = threading.Event(), {"health": True}
    monkeypatch.setattr(Upstream, "wait_for_queues", blocked)
    monkeypatch.setattr(InferStream, "_track", lambda *_: None)  # so all count as unanswered
    with gate.grpc() as stream:
        for _ in range(MAX_AHEAD + 1):
            stream.send(probe)
        for _ in range(MAX_AHEAD):
            stream.receive()
        with pytest.raises(queue.Empty):
            stream.receive(seconds=0.2)
        released.set()
        stream.receive()
