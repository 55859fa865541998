"""The conformance suite on the CPU. tests/gpu runs it on CUDA, and test_trtllm.py on that runner."""

import pytest
import torch

from draftgate.runners.protocol import ReturnLogits
from tests.compiled.conformance import Conformance, Driver
from tests.engine.test_tiny_models import mixed
from tests.support import engines, tiny
from tests.support.script import ask, drain, submit

CASES = [
    (runtime, name, "float32") for runtime in ("torch", "onnx") for name in engines.ARCHITECTURES
]
CASES += [("onnx", "qwen3", "float16"), ("torch", "qwen3", "bfloat16")]


class TestOnTheCpu(Conformance):
    @pytest.fixture(scope="class", params=CASES, ids="-".join)
    @classmethod
    def subject(cls, request, make_model, tmp_path_factory):
        runtime, name, dtype = request.param
        model = make_model(**engines.ARCHITECTURES[name])
        made = engines.subject(tmp_path_factory.mktemp("subject"), model, runtime, dtype)
        # Garbage in every unused cell. A paged cache must not even read it.
        for runner in (made.engine.pair.target, made.engine.pair.draft):
            with torch.inference_mode():
                runner._cache.normal_(0, 100) if runtime == "onnx" else runner.cache.fill_(
                    torch.nan
                )
        return made


def test_a_slot_is_not_poisoned_by_a_request_that_produced_nan(target, tmp_path):
    driver = Driver(engines.subject(tmp_path, target, "onnx"), "target")
    driver.runner._constants["embedding"][63] = torch.nan
    driver.feed(ReturnLogits.NONE, {0: [4, 5, 6, 63, 7]})
    driver.roll_back(0, 0)
    driver.feed(ReturnLogits.ALL, {0: [8, 9]})


def test_slots_give_the_torch_runners_tokens_for_every_verifier(draft, target, head, tmp_path):
    """More requests than slots."""
    engines.build(tmp_path, draft, target, max_batch_size=5)
    compiled = tiny.engine(None, None, runtime="onnx", engines=tmp_path, pivot_head=head)
    answers = [submit(compiled, tiny.prompt(1 + 4 * n, n), **mixed(n)) for n in range(8)]
    drain(compiled)
    plain = tiny.engine(draft, target, pivot_head=head)
    assert [each.ids for each in answers] == [
        ask(plain, tiny.prompt(1 + 4 * n, n), **mixed(n)).ids for n in range(8)
    ]


def test_a_prompt_longer_than_the_prefill_profile(make_model, tmp_path):
    model = make_model(max_position_embeddings=1200)
    engines.build(tmp_path, model, model)
    compiled = tiny.engine(None, None, runtime="onnx", engines=tmp_path, prefill_tokens=2000)
    prompt = tiny.prompt(1100)
    assert (
        ask(compiled, prompt, max_tokens=8).ids
        == ask(tiny.engine(model, model), prompt, max_tokens=8).ids
    )
