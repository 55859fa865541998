"""From a model's logits to each place's statistics: `sampling.Sampler.score`, in two kernels."""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused.cutoffs import cut_and_total
from draftgate.verify.fused.shared import (
    View,
    cleaned,
    is_adjusted,
    leader,
    needs,
    scaled,
    temperatures,
    tile_ids,
)


@triton.jit(do_not_specialize=["live", "drafts", "drafts_stride", "bans", "slots", "first_slot"])
def tile_statistics(
    source: tl.tensor,
    view: View,
    parts: tl.tensor,
    settings: tl.tensor,
    biases: tl.tensor,
    masks: tl.tensor,
    uses: tl.tensor,
    banned: tl.tensor,
    live: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    bans: int,
    slots: int,
    first_slot: int,
    SOURCE_STRIDE: tl.constexpr,
    KEEP: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One program per row, slot of `source` and tile. KEEP copies the logits into the view."""
    row, step, tile = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    if step >= tl.load(live + row):
        return
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    slot, params = first_slot + step, settings + row * f.SETTINGS
    place, own = row * slots + slot, row * tl.num_programs(1) + step
    group, ids = tile_ids(tile, TILE, GROUP)
    inside, part = ids < VOCAB, parts + (own * TILES + tile) * f.STATISTICS

    stored = tl.load(source + own * SOURCE_STRIDE + ids, inside, 0.0)
    if KEEP:
        tl.store(view.logits + place * STRIDE + ids, stored, inside)
    wide = stored.to(tl.float32)
    tl.store(part + f.BROKEN, tl.max(((wide != wide) | (wide == f.INF)).to(tl.float32)))
    logits = tl.where(inside, cleaned(stored), f.IMPOSSIBLE)
    raw_peak = tl.max(logits)
    tl.store(part + f.RAW_PEAK, raw_peak)

    temperature, soft_temperature = temperatures(params)
    needs_raw, needs_soft, needs_second = needs(params)
    if needs_raw:
        _store_moments(part + f.RAW_TOTAL, scaled(logits, raw_peak, 1.0))
    if needs_soft:
        _store_moments(part + f.SOFT_TOTAL, scaled(logits, raw_peak, soft_temperature))

    adjusted = tl.where(inside, logits, -f.INF)
    if is_adjusted(params):
        in_tables = tl.load(params + f.STATE_ROW).to(tl.int64) * VOCAB + ids
        if tl.load(params + f.BIASED) > 0:
            adjusted += tl.load(biases + in_tables, inside, 0.0)
        if tl.load(params + f.PENALISED) > 0:
            used = tl.load(uses + in_tables, inside, 0)
            for earlier in range(slot):
                used += (ids == tl.load(drafts + row * drafts_stride + earlier)).to(tl.int64)
            adjusted = _penalised(adjusted, used, params)
        if slot < tl.load(params + f.MIN_TOKENS_LEFT):
            for ban in range(bans):
                adjusted = tl.where(ids == tl.load(banned + row * bans + ban), -f.INF, adjusted)
        if tl.load(params + f.MASKED) > 0:
            words = masks + place * tl.cdiv(VOCAB, f.WORD_BITS) + ids // f.WORD_BITS
            allowed = (tl.load(words, inside, 0) >> (ids % f.WORD_BITS)) & 1
            adjusted = tl.where(allowed != 0, adjusted, -f.INF)
        tl.store(view.adjusted + place * STRIDE + ids, adjusted, inside)

    peak, best = leader(adjusted, ids)
    tl.store(part + f.PEAK, peak)
    tl.store(part + f.BEST, best)
    if needs_second:
        second, runner_up = leader(tl.where(ids == best, -f.INF, adjusted), ids)
        tl.store(part + f.SECOND, second)
        tl.store(part + f.RUNNER_UP, runner_up)
    if tl.load(params + f.GREEDY) == 0:
        tl.store(part + f.TOTAL, tl.sum(tl.exp(scaled(adjusted, peak, temperature))))
        tl.store(view.groups + place * TILES * (TILE // GROUP) + group, tl.max(adjusted, 1))


@triton.jit
def _penalised(logits: tl.tensor, used: tl.tensor, params: tl.tensor) -> tl.tensor:
    repetition, counts = tl.load(params + f.REPETITION), (used % f.PROMPT_USE).to(tl.float32)
    damped = tl.where(logits > 0, logits / repetition, logits * repetition)
    present = tl.where(counts > 0, tl.load(params + f.PRESENCE), 0.0)
    return tl.where(used > 0, damped, logits) - present - tl.load(params + f.FREQUENCY) * counts


@triton.jit
def _store_moments(total: tl.tensor, logits: tl.tensor) -> None:
    """A tile's total, and in its entropy's field the sum of each weight times its log."""
    weights = tl.exp(logits)
    tl.store(total, tl.sum(weights))
    tl.store(total + 1, tl.sum(weights * logits))


@triton.jit
def _join_moments(total: tl.tensor, parts: tl.tensor, inside: tl.tensor, shift: tl.tensor) -> None:
    """The place's total and entropy. shift: each tile's peak, scaled against the place's."""
    totals, shares = tl.load(parts, inside, 0.0), tl.exp(shift)
    joined = tl.sum(totals * shares)
    moment = tl.sum(shares * (tl.load(parts + 1, inside, 0.0) + totals * shift))
    tl.store(total, joined)
    tl.store(total + 1, tl.log(joined) - moment / joined)


@triton.jit(do_not_specialize=["live", "drafts", "drafts_stride", "slots", "first_slot"])
def merge_statistics(
    view: View,
    parts: tl.tensor,
    chosen_groups: tl.tensor,
    survivors: tl.tensor,
    settings: tl.tensor,
    live: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    first_slot: int,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> None:
    """One program per row and slot that was surveyed. Two buffers are for `cut_and_total` alone."""
    row, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if step >= tl.load(live + row):
        return
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    slot, params = first_slot + step, settings + row * f.SETTINGS
    place, own = row * slots + slot, row * tl.num_programs(1) + step
    tile = tl.arange(0, TILE_BLOCK)
    inside, part = tile < TILES, parts + (own * TILES + tile) * f.STATISTICS
    statistics = view.statistics + place * f.STATISTICS

    raw_peaks = tl.load(part + f.RAW_PEAK, inside, f.IMPOSSIBLE)
    raw_peak = tl.max(raw_peaks)
    broken = (tl.max(tl.load(part + f.BROKEN, inside, 0.0)) > 0) | (raw_peak <= f.IMPOSSIBLE)
    tl.store(statistics + f.BROKEN, broken.to(tl.float32))
    tl.store(statistics + f.RAW_PEAK, raw_peak)

    temperature, soft_temperature = temperatures(params)
    needs_raw, needs_soft, needs_second = needs(params)
    if needs_raw:
        shift = scaled(raw_peaks, raw_peak, 1.0)
        _join_moments(statistics + f.RAW_TOTAL, part + f.RAW_TOTAL, inside, shift)
        raw_total = tl.sum(tl.load(part + f.RAW_TOTAL, inside, 0.0) * tl.exp(shift))
        draft = tl.load(drafts + row * drafts_stride + slot)
        log_prob = (
            cleaned(tl.load(view.logits + place * STRIDE + draft)) - raw_peak - tl.log(raw_total)
        )
        tl.store(statistics + f.DRAFT_LOG_PROB, log_prob)
        tl.store(statistics + f.DRAFT_PROB, tl.exp(log_prob))
    if needs_soft:
        soft_shift = scaled(raw_peaks, raw_peak, soft_temperature)
        _join_moments(statistics + f.SOFT_TOTAL, part + f.SOFT_TOTAL, inside, soft_shift)

    peaks, bests = tl.load(part + f.PEAK, inside, -f.INF), tl.load(part + f.BEST, inside, f.INF)
    peak, best = leader(peaks, bests)
    tl.store(statistics + f.PEAK, peak)
    tl.store(statistics + f.BEST, best)
    if needs_second:
        winner = bests == best
        second, runner_up = leader(
            tl.where(winner, tl.load(part + f.SECOND, winner, 0.0), peaks),
            tl.where(winner, tl.load(part + f.RUNNER_UP, winner, 0.0), bests),
        )
        tl.store(statistics + f.SECOND, second)
        tl.store(statistics + f.RUNNER_UP, runner_up)

    if tl.load(params + f.GREEDY) == 0:
        shares = tl.exp(scaled(peaks, peak, temperature))
        cut, total = cut_and_total(
            view,
            chosen_groups + own * TILES * (TILE // GROUP),
            survivors + own * VOCAB,
            place,
            params,
            tl.maximum(peak, f.IMPOSSIBLE),
            tl.sum(tl.load(part + f.TOTAL, inside, 0.0) * shares),
            VOCAB,
            STRIDE,
            TILE,
            GROUP,
            TILE_BLOCK,
        )
        tl.store(statistics + f.CUT, cut)
        tl.store(statistics + f.TOTAL, total)
