"""Everything that needs a CUDA device, but for the kernels' own tests in tests/model."""

import json

import numpy as np
import pytest
import torch

from draftgate.engine.launch import Graphed
from draftgate.errors import SetupError
from draftgate.runners.compiled.tensorrt_library import TensorRT
from tests.compiled.conformance import Conformance
from tests.engine.test_tiny_models import mixed
from tests.support import engines, reference, tiny
from tests.support.script import VERIFIERS, drain, submit
from tests.support.triton import serving

pytestmark = pytest.mark.gpu


def require(runtime):
    if runtime == "tensorrt":
        try:
            TensorRT.find()
        except SetupError as error:
            pytest.skip(str(error))


CASES = [
    (runtime, name, dtype)
    for runtime in ("torch", "tensorrt")
    for name, dtype in [("llama", "bfloat16"), ("qwen2", "float16"), ("qwen3", "bfloat16")]
]


class TestOnCuda(Conformance):
    @pytest.fixture(scope="class", params=CASES, ids="-".join)
    @classmethod
    def subject(cls, request, make_model, tmp_path_factory):
        runtime, name, dtype = request.param
        require(runtime)
        model = make_model(**engines.ARCHITECTURES[name])
        return engines.subject(tmp_path_factory.mktemp("subject"), model, runtime, dtype, "cuda")


def test_graphs_give_the_tokens_of_eager_execution(draft, target, head):
    def run(eager):
        engine = tiny.engine(
            draft, target, pivot_head=head, device="cuda", dtype="float32", eager=eager
        )
        assert isinstance(engine.launcher, Graphed) != eager
        answers = [submit(engine, tiny.prompt(3 + 3 * n, n), **mixed(n)) for n in range(8)]
        drain(engine)
        return [(answer.ids, answer.origins) for answer in answers]

    assert run(eager=False) == run(eager=True)


def test_lossless_sampling_in_graphs_gives_the_targets_distribution(draft, target):
    runs, prompt, settings = 4000, [4, 5, 6], {"temperature": 1.5, "top_k": 6, "top_p": 0.95}
    engine = tiny.engine(
        draft, target, device="cuda", dtype="float32", max_batch_size=64, max_queue=runs
    )
    answers = [submit(engine, prompt, max_tokens=1, seed=seed, **settings) for seed in range(runs)]
    drain(engine)
    logits = tiny.reference_model(target)(torch.tensor([prompt])).logits[0, -1]
    shares = np.bincount([answer.ids[0] for answer in answers], minlength=64) / runs
    assert shares == pytest.approx(reference.view(logits, settings).sampling, abs=0.03)


@pytest.mark.parametrize("runtime", ["torch", "tensorrt"])
def test_triton_serves_every_verifier(runtime, make_model, tmp_path):
    require(runtime)
    model = make_model(**engines.ARCHITECTURES["qwen3"])
    options = {"draft": model, "target": model, "runtime": runtime, "device": "cuda"}
    if runtime == "tensorrt":
        engines.build(tmp_path / "engines", **options)
        options["engines"] = tmp_path / "engines"
    with serving(
        pivot_head=tiny.save_head(tmp_path / "head.safetensors", model), **options
    ) as triton:
        for verifier in VERIFIERS:
            response = triton.generate(
                {
                    "text_input": "w4 w5",
                    "max_tokens": 40,
                    "seed": 0,
                    "end_id": -1,
                    "verifier": verifier,
                }
            )
            assert (response["num_output_tokens"], json.loads(response["receipt"])["verifier"]) == (
                40,
                verifier,
            )
            assert verifier != "lossless" or response["acceptance_rate"] > 0.6
