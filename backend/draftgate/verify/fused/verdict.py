"""`verdict.decide` as two kernels, with `drawing.race_ending` between them. One program per row."""

import triton
import triton.language as tl

from draftgate.verify.fused import fields as f
from draftgate.verify.fused import ledger
from draftgate.verify.fused.drawing import winner
from draftgate.verify.fused.rules import ruling
from draftgate.verify.fused.shared import View, adjusted_logits, cleaned, is_steered, sampling_probs


@triton.jit
def _chance_of(
    view: View,
    place: tl.tensor,
    tokens: tl.tensor,
    known: tl.tensor,
    params: tl.tensor,
    STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of drawing each slot's token, and whether that is banned."""
    statistics = view.statistics + place * f.STATISTICS
    adjusted = adjusted_logits(view, place * STRIDE + tokens, known, params)
    if tl.load(params + f.GREEDY) > 0:
        chance = (tokens == tl.load(statistics + f.BEST, known, -1.0)).to(tl.float32)
    else:
        chance = sampling_probs(adjusted, statistics, known, params)
    return chance, adjusted == -f.INF


@triton.jit
def _leniency(position: tl.tensor, params: tl.tensor) -> tl.tensor:
    strict_tokens, floor = tl.load(params + f.STRICT_TOKENS), tl.load(params + f.FLOOR)
    ramp = tl.exp(tl.load(params + f.EXPONENT) * tl.log(position / (strict_tokens + 1)))
    return tl.where(position <= floor, 0.0, tl.where(position > strict_tokens, 1.0, ramp))


@triton.jit
def _window_steps(
    target: View,
    forced: tl.tensor,
    place: tl.tensor,
    real: tl.tensor,
    params: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    ours, window_steps = target.statistics + place * f.STATISTICS, real.to(tl.int32)
    if tl.load(params + f.COUNTS_DECISIONS) > 0:
        window_steps = tl.where(
            1 / tl.load(ours + f.RAW_TOTAL, real, 1.0) < f.DECISIVE, window_steps, 0
        )
    if is_steered(params):
        best = place * STRIDE + tl.load(ours + f.BEST, real, 0.0).to(tl.int64)
        logit = cleaned(tl.load(target.logits + best, real, 0.0))
        overruled = logit < tl.load(ours + f.RAW_PEAK, real, 0.0)
        alone = tl.load(forced + place, real & (tl.load(params + f.MASKED) > 0), 0) != 0
        swayed = real & (tl.load(params + f.BIASED) > tl.load(params + f.GREEDY))
        window_steps = tl.where(overruled | alone | swayed, f.DICTATED, window_steps)
    return window_steps


@triton.jit
def _positions(window_steps: tl.tensor, slot: tl.tensor, params: tl.tensor) -> tl.tensor:
    count = tl.load(params + f.STRICT_POSITION) + tl.cumsum(tl.maximum(window_steps, 0), 0)
    restarts = (slot[None, :] <= slot[:, None]) & (window_steps == f.DICTATED)[None, :]
    return tl.maximum(count - tl.max(tl.where(restarts, count[None, :], 0.0), 1), 1.0)


@triton.jit(do_not_specialize=["counts", "drafts", "drafts_stride", "slots", "columns"])
def judge(
    target: View,
    draft: View,
    distances: tl.tensor,
    pivots: tl.tensor,
    endings: tl.tensor,
    packed: tl.tensor,
    settings: tl.tensor,
    numbers: tl.tensor,
    uniforms: tl.tensor,
    forced: tl.tensor,
    openers: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    columns: int,
    DRAFT_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> None:
    """Packs the drafts that stand, and says how the row's round ends."""
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, f.SLOT_BLOCK)
    params, k, place = settings + row * f.SETTINGS, tl.load(counts + row) - 1, row * slots + slot
    drafted, real = slot < k, slot <= k
    tokens = tl.load(drafts + row * drafts_stride + slot, drafted, 0)
    ours, theirs = target.statistics + place * f.STATISTICS, draft.statistics + place * f.STATISTICS
    has_probs = tl.load(params + f.HAS_DRAFT_PROBS) > 0

    target_prob, banned = _chance_of(target, place, tokens, drafted, params, STRIDE)
    draft_prob = _chance_of(draft, place, tokens, drafted & has_probs, params, DRAFT_STRIDE)[0]
    ratio = target_prob / tl.where(has_probs, draft_prob, 1.0)
    lossless = tl.where(ratio == ratio, tl.minimum(ratio, 1.0), 0.0)
    accept, source = ruling(
        tl.load(params + f.RULE),
        numbers + row * f.PARAMETERS,
        tokens,
        k,
        lossless,
        ours,
        theirs,
        distances + place * TILES,
        pivots + place,
        VOCAB,
        TILES,
        TILE_BLOCK,
    )

    chance = uniforms + place * f.PURPOSES
    window_steps = _window_steps(target, forced, place, real, params, STRIDE)
    eta = _leniency(_positions(window_steps, slot, params), params)
    eta = tl.where(window_steps == f.DICTATED, 0.0, eta)
    lean = tl.where(tl.load(openers + tokens, drafted, 0) != 0, 0.0, eta)
    if ledger.keeps_ledger(params):
        spent = tl.load(params + f.SPENT)
        lift = ledger.lifts(numbers + row * f.PARAMETERS, spent, lossless, lean, k)
        accept = tl.minimum(lift * lossless, 1.0)
        tl.store(ours + f.LIFT, lift, drafted)
    accept = lean * accept + (1 - lean) * lossless
    lossless_source = tl.where(drafted, f.RESIDUAL, f.TARGET)
    source = tl.where(tl.load(chance + f.FOR_COMPONENT, real, 1.0) < lean, source, lossless_source)

    # Without a usable draft there is nothing to lean towards, whatever the rule says.
    leans = has_probs & real & (drafted | (source == f.DRAFT))
    target_alone = (k == 0) | (tl.load(theirs + f.BROKEN, leans, 0.0) > 0)
    source = tl.where(target_alone, f.TARGET, source)
    lossless_source = tl.where(target_alone, f.TARGET, lossless_source)
    tl.store(ours + f.LENIENCY, tl.where(target_alone, 0.0, eta), drafted)

    eligible = drafted & ~(target_alone | banned | (tl.load(ours + f.BROKEN, real, 0.0) > 0))
    toss = tl.load(chance + f.FOR_ACCEPT, real, 1.0)
    last = tl.min(tl.where(eligible & (toss < accept), f.SLOT_BLOCK, slot))
    ending = endings + row * f.ENDING
    tl.store(ending + f.LAST, last)
    tl.store(ending + f.SOURCE, tl.sum(tl.where(slot == last, source, 0)))
    tl.store(ending + f.LOSSLESS_SOURCE, tl.sum(tl.where(slot == last, lossless_source, 0)))
    stood = eligible & (toss < lossless)
    tl.store(ending + f.STOOD, tl.sum(((slot == last) & stood).to(tl.int32)))

    out, kept, inside = packed + row * columns + slot, slot < last, slot < slots
    wanted = kept & (tl.load(params + f.WANTS_LOG_PROBS) > 0)
    tl.store(out, tl.where(kept, tokens, -1), inside)
    tl.store(out + f.ORIGINS * slots, tl.where(stood, f.ACCEPTED, f.RELAXED), inside)
    tl.store(out + f.LOG_PROBS * slots, tl.load(ours + f.DRAFT_LOG_PROB, wanted, 0.0), inside)
    tl.store(out + f.WINDOW_STEPS * slots, window_steps.to(tl.float32), inside)


@triton.jit
def _drawn(
    source: tl.tensor,
    row: tl.tensor,
    ours: tl.tensor,
    theirs: tl.tensor,
    tile_winners: tl.tensor,
    params: tl.tensor,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> tl.tensor:
    token = tl.load(ours + f.BEST)
    if tl.load(params + f.GREEDY) > 0:
        if source == f.DRAFT:
            token = tl.load(theirs + f.BEST)
    elif source != f.ARGMAX:
        speed, own = winner(tile_winners, row, source, TILES, TILE_BLOCK)
        token = tl.where(speed > 0, own, winner(tile_winners, row, f.TARGET, TILES, TILE_BLOCK)[1])
    return token.to(tl.int64)


@triton.jit(do_not_specialize=["counts", "drafts", "drafts_stride", "slots", "columns"])
def conclude(
    target: View,
    draft: View,
    tile_winners: tl.tensor,
    sums: tl.tensor,
    endings: tl.tensor,
    packed: tl.tensor,
    settings: tl.tensor,
    openers: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: int,
    slots: int,
    columns: int,
    DRAFT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
) -> None:
    """Packs the token that ends the row's round, and the charges."""
    row = tl.program_id(0).to(tl.int64)
    params, ending = settings + row * f.SETTINGS, endings + row * f.ENDING
    k, last = tl.load(counts + row) - 1, tl.load(ending + f.LAST)
    place = row * slots + last
    ours, theirs = target.statistics + place * f.STATISTICS, draft.statistics + place * f.STATISTICS
    source, lossless_source = tl.load(ending + f.SOURCE), tl.load(ending + f.LOSSLESS_SOURCE)
    token = _drawn(source, row, ours, theirs, tile_winners, params, TILES, TILE_BLOCK)
    origin = tl.where(last == k, f.BONUS, f.RECOVERED)
    strict = _drawn(lossless_source, row, ours, theirs, tile_winners, params, TILES, TILE_BLOCK)
    # A rule's own draw must not open a call. What lossless verification gives takes its place.
    opens, stood = tl.load(openers + token) != 0, tl.load(ending + f.STOOD) > 0
    origin = tl.where(
        opens, tl.where(stood, f.ACCEPTED, origin), tl.where(token == strict, origin, f.RELAXED)
    )
    own_drafts = drafts + row * drafts_stride
    token = tl.where(opens, tl.where(stood, tl.load(own_drafts + last), strict), token)

    out = packed + row * columns
    tl.store(out + last, token)
    tl.store(out + f.ORIGINS * slots + last, origin)
    if tl.load(params + f.WANTS_LOG_PROBS) > 0:
        logit = cleaned(tl.load(target.logits + place * STRIDE + token))
        log_prob = logit - tl.load(ours + f.RAW_PEAK) - tl.log(tl.load(ours + f.RAW_TOTAL))
        tl.store(out + f.LOG_PROBS * slots + last, log_prob)
    tl.store(out + f.PER_ROW * slots, tl.load(ours + f.BROKEN))
    tl.store(out + f.PER_ROW * slots + 1, k)

    slot, charges = tl.arange(0, f.SLOT_BLOCK), tl.zeros([f.SLOT_BLOCK], tl.float32)
    if ledger.keeps_ledger(params):
        charged, places = (slot <= last) & (slot < k), row * slots + slot
        proposed = tl.load(own_drafts + slot, charged, 0)
        has_probs = tl.load(params + f.HAS_DRAFT_PROBS) > 0
        tokens = tl.where(slot == last, token, proposed)
        target_prob = _chance_of(target, places, tokens, charged, params, STRIDE)[0]
        draft_prob = _chance_of(draft, places, tokens, charged & has_probs, params, DRAFT_STRIDE)[0]
        draft_prob = tl.where(has_probs, draft_prob, (tokens == proposed).to(tl.float32))
        charges = ledger.charges(
            draft_prob / target_prob,
            tl.load(openers + tokens) != 0,
            charged,
            target.statistics + places * f.STATISTICS,
            sums + places * TILES * 2,
            TILES,
            TILE_BLOCK,
        )
    tl.store(out + f.CHARGES * slots + slot, charges, slot < slots)
