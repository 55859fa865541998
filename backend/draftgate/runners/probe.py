"""The probe: a fixed series of passes that shows at start-up whether a runner computes correctly."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftgate.runners.protocol import Batch, ReturnLogits, Runner

PROBE_LENGTH = 24

# (start, tokens fed, logits returned) for a prefill, a decode step, a verify pass across a page boundary, and
# a rollback into that pass. Engine manifests store the results of exactly these passes.
_PASSES = (
    (0, 13, ReturnLogits.NONE),
    (13, 1, ReturnLogits.LAST),
    (14, 6, ReturnLogits.ALL),
    (16, 2, ReturnLogits.ALL),
)


class ProbeResult(NamedTuple):
    """The values at the probed positions, in float32 on the CPU."""

    logits: Tensor  # [9, head rows]
    hidden: Tensor | None  # [8, hidden], from the last two passes


@torch.inference_mode()
def run_probe(runner: Runner, vocab_size: int) -> ProbeResult:
    """Runs the probe's passes, which overwrite the first pages of the cache."""
    tokens, fed = _tokens(vocab_size), 0
    logits, hidden = [], []
    for start, count, want in _PASSES:
        output = runner.forward(_batch(runner, [tokens[fed : fed + count]], start), want)
        fed += count
        if want is not ReturnLogits.NONE:
            logits.append(output.logits[0].float().cpu())
        if output.hidden is not None:
            hidden.append(output.hidden[0].float().cpu())
    return ProbeResult(torch.cat(logits), torch.cat(hidden) if hidden else None)


@torch.inference_mode()
def expected_probe(runner: Runner, vocab_size: int) -> ProbeResult:
    """What `run_probe` should give, from a single pass. The cache needs room for two sequences."""
    tokens = _tokens(vocab_size)
    straight, rolled_back = tokens[:20], tokens[:16] + tokens[20:] + [0, 0]
    logits, hidden = runner.forward(_batch(runner, [straight, rolled_back], 0), ReturnLogits.ALL)
    return ProbeResult(
        torch.cat([logits[0, 13:], logits[1, 16:18]]),
        None if hidden is None else torch.cat([hidden[0, 14:], hidden[1, 16:18]]),
    )


def relative_errors(values: Tensor, reference: Tensor) -> Tensor:
    """Both are [positions, n]. Returns each position's RMS error over the reference's deviation."""
    errors = (values - reference).square().mean(-1).sqrt() / reference.std(-1)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def relative_error(values: Tensor, reference: Tensor) -> float:
    """Both are [positions, n]. Returns the largest of the `relative_errors`."""
    return float(relative_errors(values, reference).max())


def _tokens(vocab_size: int) -> list[int]:
    return [(7919 * index + 11) % vocab_size for index in range(22)]


def _batch(runner: Runner, rows: list[list[int]], start: int) -> Batch:
    tokens = torch.tensor(rows, device=runner.device)
    pages = len(rows) * runner.capacity.pages_for(PROBE_LENGTH)
    return Batch(
        tokens,
        tokens.new_full([len(rows)], start),
        tokens.new_full([len(rows)], len(rows[0])),
        torch.arange(pages, device=runner.device).view(len(rows), -1),
    )
