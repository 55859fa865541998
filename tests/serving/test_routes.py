"""What clients get from a real Triton."""

import json
import urllib.error
from unittest.mock import ANY

import numpy as np
import pytest

from draftgate.base.errors import RequestError
from draftgate.serving import client
from tests.support import tiny
from tests.support.script import VERIFIERS, ask
from tests.support.triton import as_list, eventually, text_of

TEXT, IDS = "w4 w5 w6", [tiny.BOS, 4, 5, 6]
REQUEST = {"text_input": TEXT, "max_tokens": 24, "end_id": -1, "num_draft_tokens": 5}


def ends_at_once(local):
    return REQUEST | {"end_id": ask(local, IDS, max_tokens=1).ids[0]}


@pytest.mark.parametrize("immediate_eos", [False, True])
def test_every_route_gives_the_engines_text(triton, local, immediate_eos):
    request = ends_at_once(local) if immediate_eos else REQUEST
    expected = ask(local, IDS, max_tokens=24, end_id=request["end_id"])
    assert (expected.text == "") == immediate_eos

    whole = triton.generate(request)
    assert (whole["text_output"], as_list(whole["output_ids"])) == (expected.text, expected.ids)
    assert (whole["num_input_tokens"], whole["num_output_tokens"]) == (4, len(expected.ids))
    assert whole["finish_reason"] == ("stop" if immediate_eos else "length")
    assert whole["total_draft_tokens"] == expected.summary.drafted
    assert whole["acceptance_rate"] == pytest.approx(expected.summary.acceptance_rate)

    assert len(list(triton.events(request))) == 1
    events = list(triton.events(request | {"stream": True}))
    assert "".join(event["text_output"] for event in events) == expected.text
    assert [token for event in events for token in as_list(event["output_ids"])] == expected.ids
    assert ["finish_reason" in event for event in events] == [False] * (len(events) - 1) + [True]

    for empty_final in (False, True):
        for streaming in (False, True):
            with triton.grpc() as grpc:
                grpc.send(request | {"stream": streaming}, enable_empty_final_response=empty_final)
                results = grpc.until_finished()
                assert text_of(results) == expected.text
                assert streaming or len(results) == 1
                last = results[-1].get_response()
                if empty_final and not last.parameters["triton_final_response"].bool_param:
                    last = grpc.receive().get_response()
                    assert not last.outputs
                    assert last.parameters["triton_final_response"].bool_param


@pytest.mark.parametrize("verifier", VERIFIERS)
def test_every_verifier_is_served(triton, local, verifier):
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 2**63 + 5, "max_tokens": 24, "end_id": -1}
    parameters = {
        "verifier": verifier.upper(),
        "schedule": "linear",
        "strict_tokens": "6",
        "return_token_origins": True,
    }
    expected = ask(local, IDS, **sampling, **parameters)
    response = triton.generate({"text_input": TEXT, **sampling, "parameters": parameters})
    assert response["output_ids"] == expected.ids
    assert json.loads(response["receipt"]) == expected.summary.receipt | {"request_id": ANY}


def test_parameters_arrive_exactly_over_both_protocols(triton):
    parameters = {"verifier": "pad", "min_target_prob": 1.25e-9, "rearm_on": '["a\\"b", "é"]'}
    with triton.grpc() as grpc:
        grpc.send(REQUEST, parameters=parameters)
        over_grpc = grpc.until_finished()[-1].as_numpy("receipt").item()
    for text in (over_grpc, triton.generate(REQUEST | parameters)["receipt"]):
        receipt = json.loads(text)
        assert (receipt["min_target_prob"], receipt["rearm_on"][2:]) == (1.25e-9, ['a"b', "é"])
        assert (receipt["strict_tokens"], receipt["min_strict_tokens"]) == (4, 4)


def test_k_adapts_unless_it_or_a_seed_is_given(triton, local):
    request = {"text_input": TEXT, "max_tokens": 24, "end_id": -1}
    for extra, k in (({}, None), ({"seed": 1}, 5), ({"num_draft_tokens": 2}, 2)):
        response = triton.generate(request | extra)
        assert json.loads(response["receipt"])["num_draft_tokens"] == k
        assert response["output_ids"] == ask(local, IDS, max_tokens=24, end_id=-1).ids


def test_the_speculator_takes_ids_directly(triton, local):
    with triton.grpc() as grpc:
        grpc.send({"input_ids": np.array([IDS], np.int32), "max_tokens": 5}, model="speculator")
        assert text_of(grpc.until_finished()) == ask(local, IDS, max_tokens=5).text


def test_messages_stop_words_and_the_echoed_prompt(triton, local):
    words = ask(local, [tiny.BOS, 4, 9], max_tokens=3).text.split()
    request = {
        "messages": json.dumps([{"role": "user", "content": "w4"}]),
        "stop_words": ["unused", f" {words[1]} {words[2]}"],
        "exclude_input_in_output": False,
    }
    response = triton.generate(request)
    assert (response["text_output"], response["finish_reason"]) == (f"w4 w9 {words[0]}", "stop")
    assert response["output_ids"][:3] == [tiny.BOS, 4, 9]


def test_what_a_tensorrt_llm_client_sends_and_reads(triton):
    neutral = {
        "bad_words": "",
        "stop_words": "",
        "beam_width": 1,
        "length_penalty": 1.0,
        "pad_id": 2,
        "min_length": 1,
        "random_seed": np.array([[7]], np.uint64),
        "presence_penalty": 0.0,
        "return_context_logits": False,
        "return_num_output_tokens": True,
        "return_log_probs": True,
        "return_perf_metrics": True,
    }
    with triton.grpc() as grpc:
        grpc.send(REQUEST | neutral)
        (result,) = grpc.until_finished()
    log_probs = result.as_numpy("output_log_probs")
    assert log_probs.shape == (1, 1, 24)
    assert result.as_numpy("cum_log_probs").item() == pytest.approx(log_probs.sum(), abs=1e-3)
    events = ("arrival", "first_scheduled", "first_token", "last_token")
    times = [result.as_numpy(f"{event}_time_ns").item() for event in events]
    assert times == sorted(set(times))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (REQUEST | {"beam_width": 2}, "beam_width: is not supported"),
        (REQUEST | {"beam_width": 2}, "beam_width"),
        (REQUEST | {"lora_task_id": 1}, "lora_task_id: is not supported"),
        (REQUEST | {"seed": 1, "random_seed": 2}, "seed: is given twice"),
        (
            REQUEST | {"verifer": "lossy"},
            "verifer: unknown name; the nearest valid one is 'verifier'",
        ),
        (REQUEST | {"verifier": "lossy", "strict_tokens": 0}, "strict_tokens: must be at least 4"),
        (
            b'{"text_input": "w4", "parameters": {"strict_tokens": 4, "strict_tokens": 0}}',
            "strict_tokens",
        ),
        ({"text_input": "w4 " * 400_000}, "text_input: must be at most 1048576 bytes"),
        (REQUEST | {"max_tokens": 49_997}, "max_tokens: must be at most 49996"),
        (REQUEST | {"stop_words": ["a"] * 33}, "stop_words: takes at most 32"),
        (REQUEST | {"stop_words": ["a" * 257]}, "at most 256 characters"),
        ({"messages": "[" * 40 + "]" * 40}, "messages: must nest at most 32"),
        (REQUEST | {"timeout_s": 601}, "timeout_s: must be at most 600"),
        ({"max_tokens": 3}, "text_input: send either"),
        ({"stop": True, "id": "nobody-has-this-id"}, "id: no request"),
    ],
)
def test_refusals_over_http(triton, body, message):
    assert message in triton.generate(body)["error"]


def test_bad_requests_name_their_field_and_leave_a_good_stream_alone(triton, local):
    bad = [
        ("top_p", {"top_p": 2.0}, {}),
        ("temperature", {"temperature": -1.0}, {}),
        ("temperature", {"temperature": float("nan")}, {}),
        ("max_tokens", {"max_tokens": 0}, {}),
        ("text_input", {"text_input": ""}, {}),
        ("text_input", {"text_input": b"\xff\xfe"}, {}),
        ("stop_words", {"stop_words": b"\xff"}, {}),
        ("verifier", {}, {"verifier": "lossles"}),
    ]
    name = "the-good-streams-id"
    with triton.grpc() as good, triton.grpc() as other:
        good.send(REQUEST | {"max_tokens": 40_000, "stream": True}, request_id=name)
        first = good.receive()
        for field, tensors, parameters in bad:
            other.send(REQUEST | tensors, parameters=parameters)
            assert f"{field}: must" in str(other.receive())
        other.send({"text_input": np.array([["w4"], ["w5"]], object)})
        assert "text_input: has a batch of 2 rows" in str(other.receive())
        other.send({"stop": True}, request_id=name)
        results = [first, *good.until_finished()]
    assert results[-1].as_numpy("finish_reason").item() == b"cancelled"
    count = sum(result.as_numpy("num_output_tokens").item() for result in results)
    assert text_of(results) == ask(local, IDS, max_tokens=count, end_id=-1).text


def test_our_client_merges_a_stream_and_raises_refusals(triton):
    whole = client.merged(list(client.stream(triton.url, REQUEST)))
    assert whole["output_ids"] == triton.generate(REQUEST)["output_ids"]
    with pytest.raises(RequestError, match="top_p: must"):
        list(client.stream(triton.url, REQUEST | {"top_p": 2}))


def test_the_model_control_api_is_off(triton):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        triton.open("repository/models/speculator/unload", {})
    assert "not allowed" in refusal.value.read().decode()
    assert triton.generate(REQUEST)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"top_p": 2.0}, "invalid_request"),
        ({"drafter": "tree [x]"}, "invalid_request"),
        ({"max_tokens": 10**6}, "context_length_exceeded"),
        ({"strict_tokens": 1}, "below_floor"),
    ],
)
def test_an_error_has_one_code_and_one_message_in_process_and_on_every_route(
    triton, local, settings, code
):
    with pytest.raises(RequestError) as here:
        ask(local, IDS, **settings)
    with pytest.raises(RequestError) as there:
        list(client.stream(triton.url, REQUEST | settings))
    assert (type(there.value), str(there.value)) == (type(here.value), str(here.value))
    assert there.value.code == code
    assert triton.generate(REQUEST | settings)["error"].endswith(f"{here.value} [{code}]")
    with triton.grpc() as grpc:
        grpc.send(
            {"text_input": REQUEST["text_input"]},
            parameters={k: str(v) for k, v in settings.items()},
        )
        assert grpc.receive().message().endswith(f"[{code}]")


def test_metrics_count_each_drafters_tokens_by_position(triton):
    def counts():
        names = "drafted_by_total", "drafted_at_total", "accepted_at_total"
        return np.array([triton.metric(name, 'drafter="lookup"') for name in names])

    before, request = counts(), {"text_input": "w4 w5 w4 w5", "drafter": "lookup", "seed": 0}
    response = triton.generate(REQUEST | request)
    drafted, accepted = response["total_draft_tokens"], response["total_accepted_draft_tokens"]
    assert json.loads(response["receipt"])["drafted_by"] == {"lookup": drafted}
    eventually(lambda: (counts() - before >= [drafted, drafted, accepted]).all())
    assert triton.metric("drafted_at_total", 'position="1"') > 0
