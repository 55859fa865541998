"""Work stops, and both caches are freed. The `triton` fixture checks the latter after each test."""

import numpy as np

from draftgate.serving import client
from tests.support.triton import eventually

# With k left open the server may choose 0, and then the draft's cache is never used.
ENDLESS = {"max_tokens": 45_000, "end_id": -1, "num_draft_tokens": 3}
LONG = {"text_input": "w4 w5", **ENDLESS}


def name(index):
    return f"request-number-{index:04}"


def test_stop_reaches_running_and_queued_requests(triton):
    with triton.grpc() as grpc:
        for index in range(3):
            grpc.send(LONG, request_id=name(index))
        eventually(lambda: triton.gauges()["waiting_requests"] == 1)
        eventually(lambda: all(triton.gauges().values()))
        for index, ran in ((2, False), (0, True), (1, True)):
            assert (
                triton.generate({"stop": True, "id": name(index)})["finish_reason"] == "cancelled"
            )
            (result,) = grpc.until_finished()
            assert result.get_response().id == name(index)
            assert result.as_numpy("finish_reason").item() == b"cancelled"
            assert (result.as_numpy("num_output_tokens").item() > 0) == ran


def test_a_grpc_cancel_reaches_the_speculator(triton):
    request = {"input_ids": np.array([[4, 5]], np.int32), **ENDLESS}
    before = triton.metric("requests_total", "cancelled")
    with triton.grpc() as grpc:
        for _ in range(3):
            grpc.send(request | {"stream": True}, model="speculator")
        eventually(lambda: all(triton.gauges().values()))
        grpc.client.stop_stream(cancel_requests=True)
    eventually(lambda: triton.metric("requests_total", "cancelled") == before + 3)


def test_a_closed_http_stream_ends_at_its_deadline(triton):
    events = triton.events(LONG | {"stream": True, "timeout_s": 2})
    assert "finish_reason" not in next(events)
    events.close()
    assert triton.generate(LONG | {"timeout_s": 0.2})["finish_reason"] == "timeout"
    eventually(triton.idle)


def test_our_client_stops_what_it_walks_away_from(triton):
    before = triton.metric("requests_total", "cancelled")
    events = client.stream(triton.url, LONG)
    next(events)
    eventually(lambda: not triton.idle())
    events.close()
    eventually(lambda: triton.metric("requests_total", "cancelled") == before + 1)


def test_two_places_and_a_queue_of_three_refuse_five_of_ten(triton):
    with triton.grpc() as grpc:
        for index in range(10):
            grpc.send(LONG if index < 2 else LONG | {"max_tokens": 5}, request_id=name(index))
        # The refusals come while the first two still hold their places.
        assert all("overloaded:" in str(grpc.receive()) for _ in range(5))
        for index in range(2):
            triton.generate({"stop": True, "id": name(index)})
        reasons = sorted(grpc.receive().as_numpy("finish_reason").item() for _ in range(5))
    assert reasons == [b"cancelled"] * 2 + [b"length"] * 3
