"""Each format is written by its makers' code, from weights that it can hold exactly."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config

from draftgate.base.errors import SetupError
from tests.support import alike, tiny
from tests.support.references import reference

GROUP = 16


@pytest.fixture
def source(make_model):
    return make_model(hidden_size=64, intermediate_size=96, head_dim=16, initializer_range=0.1)


def rewrite(source, folder, pack, config):
    """`pack(weight)` gives the stored parts and what they stand for. Returns both folders."""
    weights = load_file(f"{source}/model.safetensors")
    packed, expanded = dict(weights), dict(weights)
    torch.manual_seed(0)
    for key in (each for each in weights if each.endswith("_proj.weight")):
        parts, expanded[key] = pack(packed.pop(key))
        packed |= {key.replace("weight", part): each for part, each in parts.items()}
    for name, tensors in {"packed": packed, "expanded": expanded}.items():
        shutil.copytree(source, folder / name)
        contiguous = {key: each.contiguous() for key, each in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors")
    tiny.change_config(folder / "packed", quantization_config=config)
    return str(folder / "packed"), str(folder / "expanded")


def assert_served_alike(packed, expanded):
    for runner in ("auto", "transformers"):
        alike.assert_same_log_probs(tiny.engine("none", packed, runner=runner), expanded)


def on_a_grid(shape, bits, groups):
    """A layer of whole levels, with its scales and zero points, each [outputs, groups]."""
    size = shape[0], shape[1] // GROUP
    scales = ((torch.rand(size) + 1) / 2 ** (bits + 2)).half().float()
    zeros = torch.randint(1, 2**bits, size)
    layer = torch.nn.Linear(*shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_((torch.randint(2**bits, shape) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def test_awq(source, tmp_path, monkeypatch):
    hollow = "accelerate", "awq", "awq.modules.linear"
    module = reference("awq.modules.linear.gemm", monkeypatch, hollow).WQLinear_GEMM

    def pack(weight):
        layer, scales, zeros = on_a_grid(weight.shape, 4, torch.arange(weight.shape[1]) // GROUP)
        made = module.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
        return made.state_dict(), layer.weight

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    assert_served_alike(*rewrite(source, tmp_path, pack, config))


@pytest.mark.parametrize(("bits", "reordered"), [(2, False), (4, True), (8, False)])
def test_gptq(source, tmp_path, monkeypatch, bits, reordered):
    name, hollow = "auto_gptq.nn_modules.qlinear.qlinear_cuda", ["auto_gptq"]
    module = reference(name, monkeypatch, hollow).QuantLinear

    def pack(weight):
        groups = (torch.randperm if reordered else torch.arange)(weight.shape[1]) // GROUP
        layer, scales, zeros = on_a_grid(weight.shape, bits, groups)
        made = module(bits, GROUP, *weight.shape[::-1], bias=False)
        made.pack(layer, scales, zeros.float(), groups.int())
        return made.state_dict(), layer.weight

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": reordered}
    assert_served_alike(*rewrite(source, tmp_path, pack, config))


def fp8_blocks(weight):
    """By transformers' own conversions, there and back."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = SimpleNamespace(
        quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32))
    )
    made = Fp8Quantize(quantizer).convert({"a.weight": [weight]})
    parts = {key.removeprefix("a."): each for key, each in made.items()}
    scales = parts["weight_scale_inv"].repeat_interleave(16, 0).repeat_interleave(32, 1)
    return parts, parts["weight"].float() * scales


def test_fp8_in_blocks(source, tmp_path, caplog):
    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    assert_served_alike(*rewrite(source, tmp_path, fp8_blocks, config))
    assert "Its fp8 weights are expanded, and take" in caplog.text


@pytest.mark.parametrize("shape", [(), (-1, 1)])
def test_fp8_with_a_scale_for_the_matrix_or_for_each_row(source, tmp_path, shape):
    def pack(weight):
        scale = (weight.abs().amax(1, keepdim=True) if shape else weight.abs().max()) / 448
        stored = (weight / scale).to(torch.float8_e4m3fn)
        parts = {"weight": stored, "weight_scale": scale, "input_scale": torch.ones(())}
        return parts, stored.float() * scale

    assert_served_alike(*rewrite(source, tmp_path, pack, {"quant_method": "fp8"}))


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": GROUP}),
        ("pack-quantized", {"num_bits": 4, "group_size": GROUP, "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    ],
)
def test_compressed_tensors(source, tmp_path, layout, weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    group = {"targets": ["Linear"], "weights": weights}
    scheme = QuantizationScheme(**group)

    def pack(weight):
        grouped = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
        scale, zero = calculate_qparams(*grouped.aminmax(dim=2), scheme.weights)
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        parts = BaseCompressor.get_value_from_registry(layout).compress(given, scheme)
        return parts, fake_quantize(weight, scale, zero, scheme.weights)

    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}}
    assert_served_alike(*rewrite(source, tmp_path, pack, config))


def test_weights_that_are_not_as_the_config_says_are_refused(source, tmp_path):
    packed, _ = rewrite(source, tmp_path, fp8_blocks, {"quant_method": "awq"})
    with pytest.raises(SetupError, match="is not stored as its quantization_config says"):
        tiny.engine("none", packed)
    tiny.change_config(packed, quantization_config=None)
    with pytest.raises(SetupError, match="quantised weights, and no quantization_config"):
        tiny.engine("none", packed)
