"""A real Triton, serving from a CUDA device."""

import json

import pytest

from tests.gpu.needs import require_runtime, require_server
from tests.support import engines, tiny
from tests.support.script import VERIFIERS
from tests.support.triton import serving

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("runtime", ["torch", "tensorrt"])
def test_triton_serves_every_verifier(runtime, make_model, tmp_path):
    require_server()
    require_runtime(runtime)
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
