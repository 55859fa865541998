"""Top-k, top-p and min-p with no sort: a search for the smallest logit that stays.

First comes a floor that no kept token lies under. Only the groups of ids that reach it are read again,
and the search runs over their survivors. Under top-k those are about k.
"""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View, adjusted_logits, scaled, temperatures

_WEIGHTLESS = tl.constexpr(104.0)  # exp(-104) is 0 in float32
_FLOOR_STEPS = tl.constexpr(8)


@triton.jit
def cut_and_total(
    view: View,
    chosen_groups: tl.tensor,
    survivors: tl.tensor,
    place: tl.tensor,
    params: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The smallest logit that stays, and the total of those that do. Ties with it stay too."""
    GROUPS: tl.constexpr = (VOCAB + TILE - 1) // TILE * (TILE // GROUP)
    temperature, _ = temperatures(params)
    top_k, top_p = tl.load(params + f.TOP_K), tl.load(params + f.TOP_P)
    cut = peak - _WEIGHTLESS * temperature
    min_p = tl.load(params + f.MIN_P)
    likely = peak + temperature * tl.log(tl.where(min_p > 0, min_p, 1.0))
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        group = tl.arange(0, TILE_BLOCK * (TILE // GROUP))
        tops = tl.load(view.groups + place * GROUPS + group, group < GROUPS, -f.INF)
        if top_k > 0:
            # If k groups reach a value, so do k tokens.
            high = peak
            for _step in range(_FLOOR_STEPS):
                middle = cut + (high - cut) / 2
                enough = tl.sum((tops >= middle).to(tl.float32)) >= top_k
                cut, high = tl.where(enough, middle, cut), tl.where(enough, high, middle)
        elif top_p < 1:
            # All the tokens under a probability of (1 - p) / VOCAB do not add up to 1 - p.
            cut = tl.maximum(cut, peak + temperature * tl.log((1 - top_p) * total / VOCAB))
        else:
            cut = tl.maximum(cut, likely)

        chosen = _append(chosen_groups, 0, group, tops >= cut)
        tl.debug_barrier()  # the threads read what one another wrote
        count = tl.zeros([], tl.int32)
        for first in range(0, chosen * GROUP, TILE):
            index = first + tl.arange(0, TILE)
            listed = index < chosen * GROUP
            ids = tl.load(chosen_groups + index // GROUP, listed, 0) * GROUP + index % GROUP
            values = adjusted_logits(view, place * STRIDE + ids, listed & (ids < VOCAB), params)
            count = _append(survivors, count, values, values >= cut)
        tl.debug_barrier()

        if top_k > 0:
            # At an infinite temperature every survivor weighs 1.
            cut = _search(survivors, count, cut, peak, f.INF, top_k, TILE)
            total = _tally(survivors, count, cut, peak, temperature, TILE)[0]
        if top_p < 1:
            cut = _search(survivors, count, cut, peak, temperature, top_p * total, TILE)
            total = _tally(survivors, count, cut, peak, temperature, TILE)[0]
        if min_p > 0:
            cut = tl.maximum(cut, likely)
            total = _tally(survivors, count, cut, peak, temperature, TILE)[0]
    return cut, total


@triton.jit
def _append(to: tl.tensor, length: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns the new length."""
    ones = wanted.to(tl.int32)
    tl.store(to + length + tl.cumsum(ones, 0) - 1, values, wanted)
    return length + tl.sum(ones)


@triton.jit
def _search(
    values: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    goal: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The largest value at or above which the weights reach `goal`, or else `low`.

    Each bound snaps to a value that is there, so this ends exactly, in about log2(count) steps.
    """
    high = peak
    while low < high:
        middle = low + (high - low) / 2
        middle = tl.where(middle > low, middle, high)
        weight, above, below = _tally(values, count, middle, peak, temperature, TILE)
        enough = weight >= goal
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit
def _tally(
    values: tl.tensor,
    count: tl.tensor,
    bar: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the values at or above `bar`, the least of those, and the most of the rest."""
    weight = tl.zeros([], tl.float32)
    above, below = weight + f.INF, weight - f.INF
    for first in range(0, count, TILE):
        index = first + tl.arange(0, TILE)
        some = tl.load(values + index, index < count, -f.INF)
        over = some >= bar
        weight += tl.sum(tl.where(over, tl.exp(scaled(some, peak, temperature)), 0.0))
        above = tl.minimum(above, tl.min(tl.where(over, some, f.INF)))
        below = tl.maximum(below, tl.max(tl.where(over, -f.INF, some)))
    return weight, above, below
