"""Steps that several kernels take. `params` points at a row's settings."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f


class View(NamedTuple):
    """A model's buffers: tensors on the host, and pointers in a kernel."""

    logits: Any  # [rows, slots, stride]
    adjusted: Any  # the same after biases, penalties, bans and masks, or empty if no row has any
    groups: Any  # [rows, slots, groups], the largest of each group of ids
    statistics: Any  # [rows, slots, STATISTICS]


@triton.jit
def cleaned(raw: tl.tensor) -> tl.tensor:
    wide = raw.to(tl.float32)
    return tl.where((wide != wide) | (wide == f.INF), 0.0, tl.maximum(wide, f.IMPOSSIBLE))


@triton.jit
def leader(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest id that has it."""
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, ids.to(tl.float32), f.INF))


@triton.jit
def scaled(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Finite, so that a weight of 0 times it is 0."""
    return tl.maximum((logits - tl.maximum(peak, f.IMPOSSIBLE)) / temperature, f.IMPOSSIBLE)


@triton.jit
def temperatures(params: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the sampling view, and for the soft one."""
    given = tl.load(params + f.TEMPERATURE)
    sampling = tl.maximum(given, f.COLDEST)
    return sampling, tl.where(given == 0, 1.0, sampling)


@triton.jit
def is_steered(params: tl.tensor) -> tl.tensor:
    return (tl.load(params + f.BIASED) > 0) | (tl.load(params + f.MASKED) > 0)


@triton.jit
def is_adjusted(params: tl.tensor) -> tl.tensor:
    banning = tl.load(params + f.MIN_TOKENS_LEFT) > 0
    return (tl.load(params + f.PENALISED) > 0) | banning | is_steered(params)


@triton.jit
def needs(params: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether a row reads the raw view, the soft view, and the runner-up."""
    rule = tl.load(params + f.RULE)
    raw = (
        (rule == f.BILD)
        | (rule == f.FSD)
        | (rule == f.PAD)
        | (tl.load(params + f.WANTS_LOG_PROBS) > 0)
    )
    raw |= tl.load(params + f.COUNTS_DECISIONS) > 0
    return raw, (rule == f.CASCADE) | (rule == f.FLY), rule == f.MARS


@triton.jit
def tile_ids(
    tile: tl.tensor, TILE: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its groups, [TILE / GROUP], and their ids, [TILE / GROUP, GROUP]."""
    group = tile * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
    return group, group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def adjusted_logits(view: View, at: tl.tensor, wanted: tl.tensor, params: tl.tensor) -> tl.tensor:
    """at: place * stride + id. A row with nothing to adjust has no copy of its own."""
    if is_adjusted(params):
        values = tl.load(view.adjusted + at, wanted, 0.0)
    else:
        values = cleaned(tl.load(view.logits + at, wanted, 0.0))
    return tl.where(wanted, values, -f.INF)


@triton.jit
def sampling_probs(
    adjusted: tl.tensor, statistics: tl.tensor, known: tl.tensor, params: tl.tensor
) -> tl.tensor:
    """For a row that is not greedy. `known` says where the statistics may be read."""
    temperature, _ = temperatures(params)
    weights = tl.exp(scaled(adjusted, tl.load(statistics + f.PEAK, known, 0.0), temperature))
    kept = adjusted >= tl.load(statistics + f.CUT, known, 0.0)
    return tl.where(kept, weights, 0.0) / tl.load(statistics + f.TOTAL, known, 1.0)


@triton.jit
def tile_probs(
    view: View,
    place: tl.tensor,
    tile: tl.tensor,
    params: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The sampling view of one tile. A group that lies wholly under the cut is not read."""
    group, ids = tile_ids(tile, TILE, GROUP)
    statistics = view.statistics + place * f.STATISTICS
    tops = tl.load(view.groups + place * tl.cdiv(VOCAB, TILE) * (TILE // GROUP) + group)
    wanted = (tops >= tl.load(statistics + f.CUT))[:, None] & (ids < VOCAB)
    adjusted = adjusted_logits(view, place * STRIDE + ids, wanted, params)
    return sampling_probs(adjusted, statistics, place >= 0, params)


@triton.jit
def drafted_probs(
    view: View,
    token: tl.tensor,
    place: tl.tensor,
    tile: tl.tensor,
    params: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """`tile_probs` for a drafter. One with no distribution puts it all on the token pointed at."""
    if tl.load(params + f.HAS_DRAFT_PROBS) > 0:
        probs = tile_probs(view, place, tile, params, VOCAB, STRIDE, TILE, GROUP)
    else:
        probs = (tile_ids(tile, TILE, GROUP)[1] == tl.load(token)).to(tl.float32)
    return probs
