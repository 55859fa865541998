"""The files of `verify/rules`, over the statistics of one row's slots."""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View, cleaned, scaled, temperatures

_JS, _KL, _TV = map(tl.constexpr, range(3))  # in the order of FSD's choices
_CHOW, _DIFF, _OPT = map(tl.constexpr, range(3))  # and of the cascade's


@triton.jit
def _times_log(probs: tl.tensor) -> tl.tensor:
    return probs * tl.log(tl.where(probs > 0, probs, 1.0))


@triton.jit(do_not_specialize=["counts", "slots"])
def compare(
    target: View,
    draft: View,
    distances: tl.tensor,
    settings: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    slots: int,
    DRAFT_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile's share of the distance between the two models. One program per row, slot and tile."""
    row, slot, tile = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    params, k = settings + row * f.SETTINGS, tl.load(counts + row) - 1
    rule, choice = tl.load(params + f.RULE), tl.load(numbers + row * f.PARAMETERS)
    fuzzy = (rule == f.FSD) & (slot < k)
    if not (fuzzy | ((rule == f.CASCADE) & (choice == _OPT) & (slot <= k))):
        return
    place, ids = row * slots + slot, tile * TILE + tl.arange(0, TILE)
    temperature = tl.where(fuzzy, 1.0, temperatures(params)[1])
    total = tl.where(fuzzy, f.RAW_TOTAL, f.SOFT_TOTAL)
    target_logs = _log_probs(target, place, ids, temperature, total, VOCAB, STRIDE)
    draft_logs = _log_probs(draft, place, ids, temperature, total, VOCAB, DRAFT_STRIDE)
    target_probs, draft_probs = tl.exp(target_logs), tl.exp(draft_logs)
    if fuzzy & (choice == _JS):
        own = (_times_log(target_probs) + _times_log(draft_probs)) / 2
        terms = own - _times_log((target_probs + draft_probs) / 2)
    elif fuzzy & (choice == _KL):
        terms = target_probs * (target_logs - draft_logs)
    else:
        terms = tl.abs(target_probs - draft_probs) / 2
    tl.store(distances + place * tl.num_programs(2) + tile, tl.sum(terms))


@triton.jit
def _log_probs(
    view: View,
    place: tl.tensor,
    ids: tl.tensor,
    temperature: tl.tensor,
    total: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    statistics = view.statistics + place * f.STATISTICS
    logits = cleaned(tl.load(view.logits + place * STRIDE + ids, ids < VOCAB, -f.INF))
    peak = tl.load(statistics + f.RAW_PEAK)
    return scaled(logits, peak, temperature) - tl.log(tl.load(statistics + total))


@triton.jit
def ruling(
    rule: tl.tensor,
    numbers: tl.tensor,
    tokens: tl.tensor,
    k: tl.tensor,
    lossless: tl.tensor,
    target: tl.tensor,
    draft: tl.tensor,
    distances: tl.tensor,
    pivots: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's chance of acceptance, and its source: the recovery's, or at slot k the bonus's.

    The last four tensors point at each slot's statistics, distances and pivot probability.
    """
    slot, tile = tl.arange(0, f.SLOT_BLOCK), tl.arange(0, TILE_BLOCK)[None, :]
    drafted, real = slot < k, slot <= k
    first, second = tl.load(numbers), tl.load(numbers + 1)
    matches = drafted & (tokens == tl.load(target + f.BEST, drafted, 0.0))
    accept, source = lossless, tl.where(drafted, f.RESIDUAL, f.TARGET)
    everywhere = tl.zeros_like(source)

    if rule == f.LOSSY:
        accept = tl.minimum(lossless + first, 1.0)
    elif rule == f.BILD:
        confident = 1 / tl.load(draft + f.RAW_TOTAL, drafted, 1.0) >= first
        tolerated = (-tl.load(target + f.DRAFT_LOG_PROB, drafted, 0.0) <= second) | matches
        accept, source = (confident & tolerated).to(tl.float32), everywhere + f.ARGMAX
    elif rule == f.CASCADE:
        measured = (real & (first == _OPT))[:, None] & (tile < TILES)
        variation = tl.sum(tl.load(distances[:, None] + tile, measured, 0.0), 1)
        confidence = tl.where(first == _CHOW, 1.0, 1 / tl.load(target + f.SOFT_TOTAL, real, 1.0))
        bar = confidence - second * tl.where(first == _OPT, variation, 1.0)
        defers = 1 / tl.load(draft + f.SOFT_TOTAL, real, 1.0) < bar
        accept = tl.where(defers, lossless, 1.0)
        source = tl.where(drafted | defers, source, f.DRAFT)
    elif rule == f.FSD:
        terms = tl.load(distances[:, None] + tile, drafted[:, None] & (tile < TILES), 0.0)
        accept, source = (tl.sum(terms, 1) <= second).to(tl.float32), everywhere + f.TARGET
    elif rule == f.FLY:
        entropy = tl.load(target + f.SOFT_ENTROPY, drafted, 0.0)
        unsure = entropy / tl.log(tl.full([], VOCAB, tl.float32)) >= first
        ahead = slot[None, :] - slot[:, None]
        misses = tl.sum(((ahead > 0) & (ahead <= second) & ~matches[None, :]).to(tl.int32), 1)
        clean = (slot + second < k) & (misses == 0)
        accept, source = (matches | (unsure & clean)).to(tl.float32), everywhere + f.TARGET
    elif rule == f.MARS:
        peak = tl.load(target + f.PEAK, drafted, 1.0)
        close = (peak > 0) & (tl.load(target + f.SECOND, drafted, 0.0) / peak > first)
        close &= tokens == tl.load(target + f.RUNNER_UP, drafted, 0.0)
        accept, source = (matches | close).to(tl.float32), everywhere + f.ARGMAX
    elif rule == f.PAD:
        plausible = tl.load(target + f.DRAFT_PROB, drafted, 0.0) >= second
        accept = tl.where((tl.load(pivots, drafted, 1.0) < first) & plausible, 1.0, lossless)
    return accept, source
