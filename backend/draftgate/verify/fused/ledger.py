"""`rules/bounded.py` as kernels: the lifts before a round is judged, and the charges after it."""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View, drafted_probs, tile_ids, tile_probs


@triton.jit
def lifts(
    numbers: tl.tensor, spent: tl.tensor, lossless: tl.tensor, lean: tl.tensor, k: tl.tensor
) -> tl.tensor:
    slot = tl.arange(0, f.SLOT_BLOCK)
    left, most, pace = tl.load(numbers) - spent, tl.load(numbers + 1), tl.load(numbers + 2)
    result = tl.full([f.SLOT_BLOCK], 1.0, tl.float32)
    for at in range(k.to(tl.int32)):
        lift = tl.minimum(most, tl.exp(tl.minimum(pace * tl.maximum(left, 0.0), 80.0)))
        result = tl.where(slot == at, lift, result)
        factors = 1 + lean * (tl.minimum(lift, 1 / tl.maximum(lossless, 1e-30)) - 1)
        left -= tl.log(tl.sum(tl.where(slot == at, factors, 0.0)))
    return result


@triton.jit(do_not_specialize=["counts", "drafts", "drafts_stride", "slots"])
def excess(
    target: View,
    draft: View,
    sums: tl.tensor,
    endings: tl.tensor,
    settings: tl.tensor,
    openers: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    DRAFT_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A tile's chance of a rejection, with the lift and without. One program per row, slot and tile."""
    row, slot, tile = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    params, place = settings + row * f.SETTINGS, row * slots + slot
    emitted = (slot <= tl.load(endings + row * f.ENDING + f.LAST)) & (
        slot + 1 < tl.load(counts + row)
    )
    if not (emitted & keeps_ledger(params)):
        return
    ids = tile_ids(tile, TILE, GROUP)[1]
    target_probs = tile_probs(target, place, tile, params, VOCAB, STRIDE, TILE, GROUP)
    token = drafts + row * drafts_stride + slot
    draft_probs = drafted_probs(draft, token, place, tile, params, VOCAB, DRAFT_STRIDE, TILE, GROUP)
    lift = tl.load(target.statistics + place * f.STATISTICS + f.LIFT)
    lifted = tl.where(tl.load(openers + ids, ids < VOCAB, 0) != 0, 1.0, lift) * target_probs
    own = sums + (place * tl.num_programs(2) + tile) * 2
    tl.store(own, tl.sum(tl.maximum(draft_probs - lifted, 0.0)))
    tl.store(own + 1, tl.sum(tl.maximum(draft_probs - target_probs, 0.0)))


@triton.jit
def keeps_ledger(params: tl.tensor) -> tl.tensor:
    return (tl.load(params + f.RULE) == f.BOUNDED) & (tl.load(params + f.GREEDY) == 0)


@triton.jit
def charges(
    ratio: tl.tensor,
    opens: tl.tensor,
    charged: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each argument is by slot. `ratio` is the draft's chance of its token over the target's."""
    tile = tl.arange(0, TILE_BLOCK)[None, :]
    own, known = sums[:, None] + tile * 2, charged[:, None] & (tile < TILES)
    rejected = tl.sum(tl.load(own, known, 0.0), 1)
    strictly = tl.sum(tl.load(own + 1, known, 0.0), 1)
    lifted = tl.minimum(ratio, tl.where(opens, 1.0, tl.load(statistics + f.LIFT, charged, 1.0)))
    lowered = ratio + (1 - ratio) * tl.where(strictly > 0, rejected / strictly, 1.0)
    eta = tl.load(statistics + f.LENIENCY, charged, 0.0)
    factor = 1 - eta + eta * tl.where(ratio > 1, lifted, lowered)
    return tl.where(charged & (eta > 0), tl.log(tl.maximum(factor, f.LEAST_FACTOR)), 0.0)
