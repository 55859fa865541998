"""`race.draw` as kernels: a race within each tile, and then one between the tiles' winners."""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View, drafted_probs, leader, tile_ids, tile_probs


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * f.FIRST_MIXER
    bits = (bits ^ (bits >> 15)) * f.SECOND_MIXER
    return bits ^ (bits >> 15)


@triton.jit
def _waits(uniform: tl.tensor, ids: tl.tensor) -> tl.tensor:
    key = (uniform * 9007199254740992.0).to(tl.int64)  # 2 ** 53
    low, high = (key & f.LOW_BITS).to(tl.uint32), (key >> 22).to(tl.uint32)
    bits = _mixed(_mixed(ids.to(tl.uint32) ^ low) ^ high) & f.LOW_BITS
    share = tl.minimum((bits.to(tl.float32) + 0.5) / 2147483648.0, f.NEARLY_ONE)
    # The short waits decide, and for them 1 - share would round the answer away.
    series = share * (1 + share * (0.5 + share * (1 / 3 + share * 0.25)))
    return tl.where(share < 0.03, series, -tl.log(1 - share))


@triton.jit
def _store_winner(best: tl.tensor, weights: tl.tensor, waits: tl.tensor, ids: tl.tensor) -> None:
    speed, token = leader(weights / waits, ids)
    tl.store(best, speed)
    tl.store(best + 1, token)


@triton.jit
def winner(
    tile_winners: tl.tensor,
    row: tl.tensor,
    source: tl.tensor,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """heats: [rows, tiles, sources, 2]. The winner's speed, 0 if nothing had weight, and its id."""
    tile = tl.arange(0, TILE_BLOCK)
    best = tile_winners + ((row * TILES + tile) * f.SOURCES + source) * 2
    return leader(tl.load(best, tile < TILES, -1.0), tl.load(best + 1, tile < TILES, 0.0))


@triton.jit(do_not_specialize=["live", "slots", "slot"])
def race_draft(
    draft: View,
    tile_winners: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    live: tl.tensor,
    slots: int,
    slot: int,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One program per row and tile."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, params = row * slots + slot, settings + row * f.SETTINGS
    if (tl.load(live + row) == 0) | (tl.load(params + f.GREEDY) > 0):
        return
    ids = tile_ids(tile, TILE, GROUP)[1]
    waits = _waits(tl.load(uniforms + place * f.PURPOSES + f.FOR_DRAFT), ids)
    best = tile_winners + ((row * tl.num_programs(1) + tile) * f.SOURCES + f.DRAFT) * 2
    _store_winner(
        best, tile_probs(draft, place, tile, params, VOCAB, STRIDE, TILE, GROUP), waits, ids
    )


@triton.jit(do_not_specialize=["live", "drafts", "drafts_stride", "slots", "slot"])
def take_draft(
    statistics: tl.tensor,
    tile_winners: tl.tensor,
    settings: tl.tensor,
    live: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    slot: int,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> None:
    """One program per row."""
    row = tl.program_id(0).to(tl.int64)
    if tl.load(live + row) == 0:
        return
    token = tl.load(statistics + (row * slots + slot) * f.STATISTICS + f.BEST)
    if tl.load(settings + row * f.SETTINGS + f.GREEDY) == 0:
        speed, drawn = winner(tile_winners, row, f.DRAFT, TILES, TILE_BLOCK)
        token = tl.where(speed > 0, drawn, token)
    tl.store(drafts + row * drafts_stride + slot, token.to(tl.int64))


@triton.jit(do_not_specialize=["drafts", "drafts_stride", "slots"])
def race_ending(
    target: View,
    draft: View,
    tile_winners: tl.tensor,
    endings: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    DRAFT_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """At the one slot where a row's round ends, a race for each source. One program per row and tile."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    params, ending = settings + row * f.SETTINGS, endings + row * f.ENDING
    if tl.load(params + f.GREEDY) > 0:
        return
    slot = tl.load(ending + f.LAST)
    place, ids = row * slots + slot, tile_ids(tile, TILE, GROUP)[1]
    waits = _waits(tl.load(uniforms + place * f.PURPOSES + f.FOR_TOKEN), ids)
    best = tile_winners + (row * tl.num_programs(1) + tile) * f.SOURCES * 2
    target_probs = tile_probs(target, place, tile, params, VOCAB, STRIDE, TILE, GROUP)
    _store_winner(best + f.TARGET * 2, target_probs, waits, ids)

    if (tl.load(ending + f.LOSSLESS_SOURCE) == f.RESIDUAL) | (
        tl.load(ending + f.SOURCE) == f.DRAFT
    ):
        token = drafts + row * drafts_stride + slot
        draft_probs = drafted_probs(
            draft, token, place, tile, params, VOCAB, DRAFT_STRIDE, TILE, GROUP
        )
        _store_winner(
            best + f.RESIDUAL * 2, tl.maximum(target_probs - draft_probs, 0.0), waits, ids
        )
        _store_winner(best + f.DRAFT * 2, draft_probs, waits, ids)
