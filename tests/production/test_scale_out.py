"""Several instances, models that do not stream, and a target over two ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc

from draftgate import Client, DraftgateError
from draftgate.base.errors import SetupError
from draftgate.base.options import Deployment
from tests.compiled.conformance import Conformance, Subject
from tests.support import engines, tiny
from tests.support.script import ask
from tests.support.triton import eventually, serving


@pytest.fixture(scope="module")
def triton():
    with serving(
        Deployment(instances=2, unary=True), target="toy-target", kv_cache_tokens=200_000
    ) as running:
        yield running


def test_http_infer_and_unary_grpc_give_the_same_text(triton):
    expected = Client(triton.url).generate("hello", max_tokens=6).text
    inputs = [
        {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["hello"]},
        {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [6]},
    ]
    with triton.open("models/ensemble/infer", {"inputs": inputs}) as response:
        outputs = {each["name"]: each["data"] for each in json.load(response)["outputs"]}
    assert outputs["text_output"] == [expected] != [""]

    tensors = [
        grpc.InferInput(each["name"], [1, 1], each["datatype"]).set_data_from_numpy(
            np.array([each["data"]], kind)
        )
        for each, kind in zip(inputs, (object, np.int32), strict=True)
    ]
    with grpc.InferenceServerClient(f"127.0.0.1:{triton.address.grpc_port}") as client:
        assert client.infer("ensemble", tensors).as_numpy("text_output")[0].decode() == expected
    assert "stream: must be false" in triton.generate({"text_input": "a", "stream": True})["error"]


def test_unary_requests_batch_on_both_instances_and_any_can_be_cancelled_by_id(triton):
    client, names = Client(triton.url), [f"a-long-enough-id-{index}" for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        answers = [
            pool.submit(client.generate, "a", id=name, max_tokens=30_000, end_id=-1)
            for name in names
        ]
        try:
            eventually(lambda: triton.metric("running_requests") == 6)
            running = [value for name, _, value in triton.metrics() if name == "running_requests"]
            client.check_health()
        finally:
            # In this order, at least some reach the instance that does not have the request.
            stops = [
                triton.generate({"stop": True, "id": names[index]}) for index in (0, 2, 4, 1, 3, 5)
            ]
    assert len(running) == 2
    assert min(running) >= 1
    assert [each.get("finish_reason") for each in stops] == ["cancelled"] * 6
    assert [each.result().finish_reason for each in answers] == ["cancelled"] * 6


class TestTwoRanks(Conformance):
    @pytest.fixture(scope="class", params=["qwen3", "biased"])
    @classmethod
    def subject(cls, request, make_model, tmp_path_factory):
        model = make_model(**engines.ARCHITECTURES[request.param])
        head = tiny.save_head(tmp_path_factory.mktemp("head") / "head", model)
        engine = tiny.engine(
            model, model, tensor_parallel=2, pivot_head=head, prefix_reuse=False, max_batch_size=4
        )
        yield Subject(engine, model, tap=1)
        engine.pair.target.workers.close()


def test_two_ranks_give_one_ranks_tokens_and_a_lost_rank_fails_requests(draft, target):
    settings = {"temperature": 1, "seed": 2, "max_tokens": 30, "verifier": "lossy"}
    engine = tiny.engine(draft, target, tensor_parallel=2)
    assert (
        ask(engine, [4, 5], **settings).ids
        == ask(tiny.engine(draft, target), [4, 5], **settings).ids
    )
    (follower,) = engine.pair.target.workers._processes
    follower.kill()
    follower.wait()
    with pytest.raises(DraftgateError, match="another rank of the target has stopped"):
        ask(engine, [4, 5])[-1].result()


def test_ranks_must_divide_the_heads(target):
    with pytest.raises(SetupError, match="must divide the 2 KV heads"):
        tiny.engine(target, target, tensor_parallel=3)
