"""A round's results, on their way from the device to the host."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftgate.verify.rejection_sampler import BY_SLOT

LEAST_LOG_PROB = -9999.0  # OpenAI's stand-in for a chance of 0, which JSON cannot hold

TopLogProbs = list[tuple[int, float]]  # the likeliest tokens at a place, the best first


@dataclass(slots=True)
class RowResult:
    """One row of a round. The first five have an entry for each accepted draft, and then for the
    one token that was drawn."""

    tokens: list[int]
    origins: list[int]
    log_probs: list[float]
    window_steps: list[int]  # what each takes of the strict window: 1, 0 or DICTATED
    charges: list[float]  # to the ledger
    drafted: int
    draft_computed: int  # the tokens that the draft's cache now holds
    failed: bool  # the drawn token is void
    # These two only if they were asked for.
    rejection: list[float] | None = None  # the draft at the drawn token's slot, then its features
    top_log_probs: list[TopLogProbs] | None = None  # by slot


def read_results(
    arrays: list[NDArray[Any]],
    rows: int,
    slots: int,
    rows_with_tops: Iterable[int],
    wants_log_probs: bool,
) -> list[RowResult]:
    """`arrays` are the tensors of a `RoundOutput`, which may have more rows, as padding.

    Unless some row `wants_log_probs`, every log-probability and charge is 0, and they are not read.
    """
    packed, (whole, fractional) = arrays[0][:rows], _columns(slots)
    integers = packed.take(whole, 1).astype(np.int64).tolist()
    floats = packed.take(fractional, 1).tolist() if wants_log_probs else [[0.0] * 2 * slots] * rows
    results = []
    for row, reals in zip(integers, floats, strict=True):
        tokens = row[:slots]
        n = slots - tokens.count(-1)
        results.append(
            RowResult(
                tokens=tokens[:n],
                origins=row[slots : slots + n],
                window_steps=row[2 * slots : 2 * slots + n],
                log_probs=reals[:n],
                charges=reals[slots : slots + n],
                failed=row[-3] > 0,
                drafted=row[-2],
                draft_computed=row[-1],
            )
        )
    if packed.shape[1] > (usual := len(whole) + len(fractional)):
        for result, rejection in zip(results, packed[:, usual:].tolist(), strict=True):
            result.rejection = rejection
    for index, tops in zip(rows_with_tops, arrays[1:], strict=True):
        results[index].top_log_probs = read_top_log_probs(tops)
    return results


@cache
def _columns(slots: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the whole numbers lie in a round's first tensor, and where the others do."""
    end = 1 + len(BY_SLOT) * slots
    of = dict(zip(BY_SLOT, np.arange(1, end).reshape(-1, slots), strict=True))
    whole = np.hstack([of["tokens"], of["origins"], of["window_steps"], [end, end + 1, 0]])
    return whole, np.hstack([of["log_probs"], of["charges"]])


def log_probs_of(logits: Tensor, vocab_size: int) -> Tensor:
    """logits: [..., head rows]. The target's own view, before any temperature, bias or mask."""
    log_probs = logits[..., :vocab_size].float().log_softmax(-1)
    return log_probs.nan_to_num(LEAST_LOG_PROB, neginf=LEAST_LOG_PROB)


def top_log_probs(log_probs: Tensor, count: int) -> Tensor:
    """log_probs: [places, vocab]. Returns [places, n, 2]: each token, and its log-probability."""
    values, tokens = log_probs.topk(min(count, log_probs.shape[1]))
    return torch.stack([tokens.double(), values.double()], -1)


def read_top_log_probs(tops: NDArray[Any]) -> list[TopLogProbs]:
    """tops: [places, n, 2], from `top_log_probs`."""
    return [[(int(token), value) for token, value in place] for place in tops.tolist()]
