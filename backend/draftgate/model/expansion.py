"""Dequantises FP8, compressed-tensors, AWQ and GPTQ checkpoints, so that every runtime can load them.

AutoAWQ and AutoGPTQ are archived, and their layouts take a few lines each, so this file reads them
itself.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftgate.base.errors import SetupError, quoted, require_extra

Config = dict[str, Any]
Parts = dict[str, Tensor]  # one module's stored tensors, by the last part of their names
Expand = Callable[[str, Parts], Tensor]  # (module name, parts) to [outputs, inputs]

_MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
_PARTS = {
    *_MARKS,
    *("weight", "qzeros", "scales", "g_idx"),
    *("weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
}
# Activations and the KV cache stay in floating point, so these scales are not needed.
UNUSED_SCALES = (
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "kv_scale"),
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word


def expander(config: Config, name: str) -> Expand:
    """Returns the function that dequantises a module. `config` is the `quantization_config`."""
    method = str(config.get("quant_method")).lower()
    if method not in _METHODS:
        raise SetupError(
            f"{name} is quantised by {quoted(method)}; draftgate reads {', '.join(_METHODS)}"
        )
    unsupported, expand = _METHODS[method]
    if found := unsupported(config):
        raise SetupError(f"{name} is in {method} with {found}, which draftgate does not read")
    return partial(expand, config)


def quantized_modules(stored: Iterable[str]) -> dict[str, list[str]]:
    """For each quantised module, the names of the tensors that are stored in place of its `weight`."""
    names = [each.rpartition(".")[::2] for each in stored]
    modules: dict[str, list[str]] = {module: [] for module, part in names if part in _MARKS}
    for module, part in names:
        if module in modules and part in _PARTS:
            modules[module].append(part)
    return modules


def _fp8(config: Config, _: str, parts: Parts) -> Tensor:
    """Dequantises FP8 that has one scale for the matrix, for each row, or for each block."""
    weight = parts["weight"].float()
    scale = parts.get("weight_scale_inv", parts.get("weight_scale", weight)).float()
    if not (block := config.get("weight_block_size")) or scale.dim() < 2:
        return weight * scale.reshape(-1, 1)
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True))
    return weight * scale[rows][:, columns]


def _awq(_: Config, __: str, parts: Parts) -> Tensor:
    levels, zeros = (
        _unpacked(parts[each], 4)[..., _AWQ_ORDER].flatten(1) for each in ("qweight", "qzeros")
    )
    groups = torch.arange(len(levels)) // (len(levels) // len(zeros))
    return _scaled(levels, zeros, parts["scales"], groups)


def _gptq(config: Config, _: str, parts: Parts) -> Tensor:
    bits, scales = config["bits"], parts["scales"]
    levels = _unpacked(parts["qweight"], bits).transpose(1, 2).flatten(0, 1)
    zeros = _unpacked(parts["qzeros"], bits).flatten(1)
    if _gptq_format(config) == "gptq":  # this format stores each zero point minus one
        zeros = (zeros + 1) % 2**bits
    in_order = torch.arange(len(levels)) // -(-len(levels) // len(scales))
    return _scaled(levels, zeros, scales, parts.get("g_idx", in_order).long())


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """words: [rows, columns] int32. Returns [rows, columns, 32 / bits], lowest bits first."""
    return ((words[..., None] >> torch.arange(0, 32, bits).int()) & (2**bits - 1)).short()


def _scaled(levels: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor) -> Tensor:
    """levels: [inputs, outputs]; zeros, scales: [groups, outputs]; groups: [inputs]."""
    return ((levels - zeros[groups]) * scales[groups].float()).T.contiguous()


def _compressed(config: Config, module: str, parts: Parts) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    groups = list(config["config_groups"].values())
    named = [one for one in groups if any(match_name(module, each) for each in one["targets"])]
    group = (named or [one for one in groups if "Linear" in one["targets"]] or groups)[0]
    if "weight_g_idx" in parts:  # activation order, which the library no longer supports
        bits, shape = group["weights"]["num_bits"], parts["weight_shape"]
        levels = unpack_from_int32(parts["weight_packed"], bits, shape)
        return levels * parts["weight_scale"].float()[:, parts["weight_g_idx"].long()]
    scheme = QuantizationScheme(targets=[module], weights=group["weights"] | {"actorder": None})
    compressor = BaseCompressor.get_value_from_registry(group.get("format") or config["format"])
    return compressor.decompress(parts, scheme)["weight"]


def _gptq_format(config: Config) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _unsupported_in_awq(config: Config) -> str | None:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    bits = config.get("bits", 4)
    return f"{bits} bits in the layout {quoted(layout)}" if (bits, layout) != (4, "gemm") else None


def _unsupported_in_gptq(config: Config) -> str | None:
    if config.get("bits") not in (2, 4, 8) or _gptq_format(config) not in ("gptq", "gptq_v2"):
        return f"{config.get('bits')} bits in the layout {quoted(_gptq_format(config))}"
    overrides = [each for each in (config.get("dynamic") or {}).values() if each]
    mixed = any(each.get("bits", config["bits"]) != config["bits"] for each in overrides)
    return "several widths" if mixed else None


def _unsupported_in_compressed(config: Config) -> str | None:
    require_extra("compressed-tensors", "compressed_tensors")
    weights = [each.get("weights") or {} for each in (config.get("config_groups") or {}).values()]
    unread = {
        "rotations": config.get("transform_config"),
        "sparse storage": (config.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "zero points in activation order": any(
            each.get("actorder") in ("group", True) and not each.get("symmetric", True)
            for each in weights
        ),
    }
    return next((feature for feature, present in unread.items() if present), None)


_METHODS: dict[str, tuple[Callable[[Config], str | None], Callable[..., Tensor]]] = {
    "fp8": (lambda _: None, _fp8),
    "fbgemm_fp8": (lambda _: None, _fp8),
    "compressed-tensors": (_unsupported_in_compressed, _compressed),
    "awq": (_unsupported_in_awq, _awq),
    "gptq": (_unsupported_in_gptq, _gptq),
}
