"""Compares the tensors that a checkpoint stores with those that its config implies."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from torch import Tensor

from draftgate.base.errors import SetupError
from draftgate.model.expansion import UNUSED_SCALES

# Older code saved these constants beside the weights.
_ROPE_TABLES = ("inv_freq", "cos_cached", "sin_cached")
_CAUSAL_MASKS = ("masked_bias", ".attn.bias", ".attention.bias")
# Activations and the KV cache stay in floating point, so their quantisation parameters go unused.
_ACTIVATION_SCALES = (*UNUSED_SCALES, ".q_scale", ".prob_scale")
_ZERO_POINTS = (".q_zero_point", ".k_zero_point", ".v_zero_point", ".output_zero_point")
_IGNORED = _ROPE_TABLES + _CAUSAL_MASKS + _ACTIVATION_SCALES + _ZERO_POINTS
_NEUTRAL_VALUES = {"bias": 0, "scales": 1}  # quantisers write these where a model has none
_LAYER = re.compile(r"(.*?\.\d+)\.")

_log = logging.getLogger(__name__)


def check_tensors(
    name: str, expected: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...] | None]
) -> None:
    for key, shape in expected.items():
        if found.get(key, ()) not in (shape, None):
            fault = (
                f"it has the shape {tuple(found[key] or ())}" if key in found else "it is missing"
            )
            raise SetupError(f"{name}: config.json implies {key} of {shape}, but {fault}")


def check_unused(
    name: str, unused: Iterable[str], used: Collection[str], read: Callable[[str], Tensor | None]
) -> None:
    """Refuses an unused tensor inside a layer that runs, since ignoring it would change the answers."""
    running = set(map(_owner, used))
    weights = sorted(key for key in unused if not key.endswith(_IGNORED))
    for key in weights:
        if _owner(key) in running and not _is_neutral(key, read(key)):
            raise SetupError(
                f"{name} stores {key}, for which its config.json gives no place. Without it the "
                "model would not answer as it was trained to. Correct the config, or remove the tensor"
            )
    if apart := [key for key in weights if _owner(key) not in running]:
        _log.warning(
            "%s stores %d tensors outside the model that its config.json describes, such as %s.",
            *(name, len(apart), apart[0]),
        )


def _owner(key: str) -> str:
    """The numbered layer that holds a tensor, or else its module."""
    layer = _LAYER.match(key)
    return layer[1] if layer else key.rpartition(".")[0]


def _is_neutral(key: str, tensor: Tensor | None) -> bool:
    neutral = _NEUTRAL_VALUES.get(key.rpartition(".")[2])
    return neutral is not None and tensor is not None and bool((tensor == neutral).all())
