import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import linear

from draftgate.assembly.pairing import choose_models
from draftgate.base.errors import SetupError
from draftgate.base.options import ModelOptions
from draftgate.model import linear as packing
from draftgate.model.devices import choose_device
from draftgate.model.stored import open_checkpoint
from tests.support import tiny

CPU = torch.device("cpu")


@pytest.fixture
def copy(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'; draftgate runs llama, qwen2, qwen3"),
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE of type dynamic"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* it is missing"),
        ({"intermediate_size": 40}, r"it has the shape \(48, 32\)"),
    ],
)
def test_an_unsupported_or_inconsistent_model_is_refused_by_name(copy, changes, message):
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(SetupError, match=message):
        open_checkpoint(str(copy)).fetch()


def test_pickled_and_truncated_weights_are_refused(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SetupError, match="cannot read"):
        open_checkpoint(str(copy)).fetch()
    weights.rename(copy / "pytorch_model.bin")
    with pytest.raises(SetupError, match="pickled weights are never loaded"):
        open_checkpoint(str(copy)).fetch()


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(SetupError, match="is not a folder, a named shape, or a hub name"):
        open_checkpoint(str(tmp_path / "absent"))


def test_eos_ids_come_from_the_generation_config_too(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert open_checkpoint(str(copy)).eos_ids == {tiny.EOS, 5, 6}


def test_the_fingerprint_follows_the_weights_and_not_their_files(make_model, target, draft):
    sharded = make_model(shard="20KB")
    assert len(list(Path(sharded).glob("*.safetensors"))) > 1
    first, second, other = (open_checkpoint(each).fingerprint for each in (target, sharded, draft))
    assert first == second != other


@pytest.mark.parametrize(
    ("name", "count"), [("qwen3-0.6b", 596_049_920), ("qwen3-8b", 8_190_735_360)]
)
def test_named_shapes_have_the_real_models_parameter_counts(name, count):
    shapes = open_checkpoint(name).architecture.tensor_shapes().values()
    assert sum(torch.Size(shape).numel() for shape in shapes) == count


def test_default_models():
    draft, target = choose_models(ModelOptions(device="cpu"))
    assert (draft, target) == (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    )
    with pytest.raises(SetupError, match="needs --draft"):
        choose_models(ModelOptions(target="some/model"))


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_a_wrong_device_is_refused(name):
    with pytest.raises(SetupError, match="--device"):
        choose_device(name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 65}, "more than the 64"),
        ({"max_model_len": 64, "kv_cache_tokens": 32}, "room for 32 tokens"),
    ],
)
def test_a_context_that_cannot_be_served_is_refused(target, options, message):
    with pytest.raises(SetupError, match=message):
        tiny.engine(target, target, **options)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize(
    ("stored", "scale"), [(torch.float32, 1), (torch.bfloat16, 1), (torch.bfloat16, 1e6)]
)
def test_packed_products_keep_float32_accuracy_and_fall_back(stored, scale, missing, monkeypatch):
    if missing:
        monkeypatch.setattr(packing, "_fbgemm_works", lambda: False)
    torch.manual_seed(0)
    weight, bias, inputs = (
        (torch.randn(37, 50) * scale).to(stored),
        torch.randn(37),
        torch.randn(7, 50),
    )
    product, _ = packing.make_linear(weight, bias, torch.float32)
    torch.testing.assert_close(
        product(inputs), linear(inputs, weight.float(), bias), atol=2e-5 * scale, rtol=0
    )
