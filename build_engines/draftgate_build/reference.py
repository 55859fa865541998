"""Computes, in plain torch, the outputs that an engine must reproduce in its probe at load."""

from functools import partial

import torch
from torch import Tensor

from draftgate.base.progress import Report
from draftgate.model.checkpoint import Checkpoint
from draftgate.model.decoder import Decoder
from draftgate.model.ops import PlainOps
from draftgate.runners.compiled.manifest import ProbeReference
from draftgate.runners.probe import PROBE_LENGTH, expected_probe
from draftgate.runners.torch_runner import TorchRunner

_SAMPLE = 256


def compute_reference(checkpoint: Checkpoint, tap: int | None, report: Report) -> ProbeReference:
    architecture = checkpoint.architecture
    on_layer = partial(report, f"Reference logits of {checkpoint.name}", total=architecture.layers)
    runner = TorchRunner(
        Decoder.for_one_pass(checkpoint, on_layer),
        PlainOps(architecture.norm_eps),
        cache_tokens=4 * PROBE_LENGTH,
        context=PROBE_LENGTH,
        taps=() if tap is None else (tap,),
    )
    logits, hidden = expected_probe(runner, checkpoint.readable_ids)
    logit_ids, logit_values = _sample(logits[:, : checkpoint.readable_ids])
    hidden_ids, hidden_values = ([], []) if hidden is None else _sample(hidden)
    return ProbeReference(
        logit_ids=logit_ids, logits=logit_values, hidden_ids=hidden_ids, hidden=hidden_values
    )


def _sample(values: Tensor) -> tuple[list[int], list[list[float]]]:
    """Return evenly spaced column indices of `values`, [positions, n], and those columns' values."""
    size = values.shape[1]
    ids = torch.linspace(0, size - 1, min(size, _SAMPLE)).round().long()
    return ids.tolist(), values[:, ids].tolist()
