"""The four OpenAI Triton kernels that stand between a layer's matrix products.

`fused.py` launches them and names their arguments' shapes. All arithmetic is in float32.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """One program per token."""
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    values = tl.load(residual + at, mask=inside, other=0.0)
    if ADD:
        added = tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        values = (values.to(tl.float32) + added).to(residual.dtype.element_ty)
        tl.store(residual + at, values, mask=inside)
    wide = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / SIZE + eps)
    gain = tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, (wide * scale * gain).to(out.dtype.element_ty), mask=inside)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    cells: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CELLS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """One program per token and head. A query is rewritten in place; the rest go to the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cell = tl.load(cells + token)
    column = tl.arange(0, BLOCK)
    inside = column < tl.where(cell < 0, 0, HALF)  # padding has no cell, and does nothing
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)

    if head < HEADS + KV_HEADS:
        if NORM:
            scale = tl.rsqrt(tl.sum(low * low + high * high) / (2 * HALF) + eps)
            gain = query_norm if head < HEADS else key_norm
            low *= scale * tl.load(gain + column, mask=inside, other=0.0).to(tl.float32)
            high *= scale * tl.load(gain + HALF + column, mask=inside, other=0.0).to(tl.float32)
        angles = rope + token * 2 * HALF + column
        cos = tl.load(angles, mask=inside, other=0.0)
        sin = tl.load(angles + HALF, mask=inside, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    destination = source
    if head >= HEADS:
        destination = cache + ((head - HEADS).to(tl.int64) * CELLS + cell) * 2 * HALF + column
    tl.store(destination, low.to(qkv.dtype.element_ty), mask=inside)
    tl.store(destination + HALF, high.to(qkv.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["pages_per_row"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    firsts: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    pages: tl.tensor,
    pages_per_row: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CELLS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Causal attention over pages, with a running softmax. One program per row, KV head and tile.

    A tile's queries are (token, query head) pairs, so a KV head is read once for its whole group,
    and only up to the tile's last token. With SPLITS above 1, so many programs share the context,
    and each writes its part and the log of its softmax's total, for `folded_kernels.merge`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0), tl.program_id(1)
    tile, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    start = tl.load(starts + row).to(tl.int32)
    count = tl.load(counts + row).to(tl.int32)
    pair = tile * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    flat = tl.load(firsts + row) + token
    column = tl.arange(0, BLOCK_SIZE)[None, :]
    real = (token < count)[:, None] & (column < SIZE)
    queries = qkv + ((flat * (HEADS + 2 * KV_HEADS) + head) * SIZE)[:, None] + column
    query = tl.load(queries, mask=real, other=0.0)
    end = tl.max(tl.where(token < count, start + token + 1, 0))

    # Finite, since a query may see none of its part's keys.
    peak = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    mixed = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32)
    for begin in range(split * BLOCK_KEYS, end, SPLITS * BLOCK_KEYS):
        position = begin + tl.arange(0, BLOCK_KEYS)
        written = position < end
        page = tl.load(pages + row * pages_per_row + position // PAGE, mask=written, other=0)
        cell = page * PAGE + position % PAGE
        keys = cache + ((kv_head.to(tl.int64) * CELLS + cell) * SIZE)[:, None] + column
        wanted = written[:, None] & (column < SIZE)
        key = tl.load(keys, mask=wanted, other=0.0)
        value = tl.load(keys + KV_HEADS * CELLS * SIZE, mask=wanted, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(position[None, :] <= (start + token)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed *= decay[:, None]
        mixed += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # as it already is for a query that saw a key
    destination = out + (flat * HEADS + head) * SIZE
    if SPLITS > 1:
        destination = out + ((flat * HEADS + head) * SPLITS + split) * (SIZE + 1)
        tl.store(destination + SIZE, peak + tl.log(total), mask=token < count)
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(destination[:, None] + column, result, mask=real)


@triton.jit
def gate(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """SiLU of the first half times the second. One program per token and block of columns."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    source = gate_up + token * 2 * SIZE + column
    opening = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(source + SIZE, mask=inside, other=0.0).to(tl.float32)
    result = opening * tl.sigmoid(opening) * up
    tl.store(out + token * SIZE + column, result.to(out.dtype.element_ty), mask=inside)
