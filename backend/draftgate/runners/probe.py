"""A fixed exercise that shows whether a runner computes what it should, before it serves."""

import torch
from torch import Tensor

from draftgate.runners.protocol import Batch, Runner, Want

PROBE_LENGTH = 24

# (start, tokens fed, what is returned): a prefill, a cached step, a verify pass across a page
# boundary, and a rollback into that pass with other tokens.
_PASSES = ((0, 13, Want.NONE), (13, 1, Want.LAST), (14, 6, Want.ALL), (16, 2, Want.ALL))


@torch.inference_mode()
def run_probe(runner: Runner, vocab_size: int) -> Tensor:
    """Returns [9, head rows] logits, in float32 on the CPU. It overwrites the first pages."""

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, device=runner.device)

    pages = tensor(list(range(-(-PROBE_LENGTH // runner.capacity.page_size))))[None]
    logits, fed = [], 0
    for start, count, want in _PASSES:
        tokens = tensor([(7919 * index + 11) % vocab_size for index in range(fed, fed + count)])
        output = runner.forward(Batch(tokens[None], tensor([start]), tensor([count]), pages), want)
        fed += count
        if want is not Want.NONE:
            logits.append(output.logits[0].float().cpu())
    return torch.cat(logits)


def relative_error(logits: Tensor, reference: Tensor) -> float:
    """Both [positions, ids]. The worst position's error, over the spread of its logits."""
    errors = (logits - reference).square().mean(-1).sqrt() / reference.std(-1)
    return float(errors.nan_to_num(nan=torch.inf).max())
