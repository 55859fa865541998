"""Paged attention on a GPU: our own split-KV kernel, or FlashAttention 3."""

from importlib import import_module

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.model.gpu import attention_kernels as kernels
from draftgate.model.ops import PAGE_SIZE, BatchLayout, HeadNorms

SMALLEST_DOT = 16  # the smallest dimension that tl.dot accepts
_LARGEST_TILE = 64
_MOST_SPLITS = 64
_NARROW = 32  # up to this many new tokens a row, the attention kernel does RoPE and caching itself


class SplitAttention:
    def __init__(self, programs: int = 256) -> None:
        """Splits the context until the launch has `programs` programs: two for each multiprocessor."""
        self._programs = programs

    def __call__(
        self, qkv: Tensor, norms: HeadNorms | None, cache: Tensor, layout: BatchLayout, eps: float
    ) -> Tensor:
        (tokens, all_heads, size), kv_heads = qkv.shape, len(cache) // 2
        heads, rows, narrow = all_heads - len(cache), len(layout.starts), layout.width <= _NARROW
        pairs, keys = layout.width * heads // kv_heads, 128 // qkv.element_size()
        tile = min(_LARGEST_TILE, max(SMALLEST_DOT, next_power_of_2(pairs)))
        if not narrow:
            tile = _LARGEST_TILE  # a fixed size, so that no prompt triggers a compilation
            _rotate_and_cache(qkv, norms, cache, layout, eps)
        # The number of splits depends only on shapes, since a CUDA graph cannot read the lengths.
        blocks = cdiv(layout.pages.shape[1] * PAGE_SIZE, keys)
        splits = min(
            _MOST_SPLITS, blocks, cdiv(self._programs, rows * kv_heads * cdiv(pairs, tile))
        )
        out = parts = qkv.new_empty(tokens, heads * size)
        if splits > 1:
            parts = qkv.new_empty(tokens * heads, splits, size + 1, dtype=torch.float32)
        kernels.attend[(rows, kv_heads, cdiv(pairs, tile) * splits)](
            *(qkv, *(norms or (qkv, qkv)), layout.angles, cache, parts),
            *(layout.firsts, layout.starts, layout.counts, layout.pages, layout.pages.stride(0)),
            *(cache.shape[1], splits, size**-0.5, eps),
            HEADS=heads,
            KV_HEADS=kv_heads,
            SIZE=size,
            PAGE=PAGE_SIZE,
            NORM=norms is not None,
            FRESH=_NARROW if narrow else 0,
            SPLIT=splits > 1,
            BLOCK_SIZE=max(SMALLEST_DOT, next_power_of_2(size)),
            BLOCK_QUERIES=tile,
            BLOCK_KEYS=keys,
        )
        if splits > 1:
            kernels.merge[(len(parts),)](
                parts, out, splits, SIZE=size, BLOCK_SIZE=next_power_of_2(size), MOST=_MOST_SPLITS
            )
        return out


class FlashAttention:
    """Uses FlashAttention 3, because version 2 needs pages of at least 256 tokens."""

    def __init__(self) -> None:
        self._attend = import_module("flash_attn_interface").flash_attn_with_kvcache
        self._layout: BatchLayout | None = None
        self._sequences: dict[str, Tensor] = {}

    def __call__(
        self, qkv: Tensor, norms: HeadNorms | None, cache: Tensor, layout: BatchLayout, eps: float
    ) -> Tensor:
        _rotate_and_cache(qkv, norms, cache, layout, eps)
        if layout is not self._layout:  # once for all the layers of a pass
            self._layout, self._sequences = layout, _as_sequences(layout, len(qkv))
        keys, values = cache.unflatten(1, (-1, PAGE_SIZE)).permute(1, 2, 0, 3).chunk(2, 2)
        queries = qkv[:, : -len(cache)]
        mixed = self._attend(
            queries, keys, values, **self._sequences, max_seqlen_q=layout.width, causal=True
        )
        return mixed.reshape(len(qkv), -1)


Attention = SplitAttention | FlashAttention  # each is called as `Ops.attend` is, with an epsilon


def _as_sequences(layout: BatchLayout, tokens: int) -> dict[str, Tensor]:
    """FlashAttention aligns its mask to the last query, so padding becomes a sequence with no keys."""
    bounds = torch.stack([layout.firsts, layout.firsts + layout.counts], 1).flatten()
    lengths = (layout.starts + layout.counts) * (layout.counts > 0)
    return {
        "cu_seqlens_q": torch.nn.functional.pad(bounds, (0, 1), value=tokens).int(),
        "cache_seqlens": torch.stack([lengths, torch.zeros_like(lengths)], 1).flatten().int(),
        "page_table": layout.pages.int()[:, None].expand(-1, 2, -1).flatten(0, 1).contiguous(),
    }


def _rotate_and_cache(
    qkv: Tensor, norms: HeadNorms | None, cache: Tensor, layout: BatchLayout, eps: float
) -> None:
    """qkv, cache: as for `Ops.attend`."""
    tokens, all_heads, size = qkv.shape
    kernels.rotate_and_cache[(tokens, all_heads)](
        *(qkv, *(norms or (qkv, qkv)), layout.angles, cache),
        *(layout.positions, layout.cells, cache.shape[1], eps),
        HEADS=all_heads - len(cache),
        KV_HEADS=len(cache) // 2,
        SIZE=size,
        NORM=norms is not None,
        BLOCK_SIZE=next_power_of_2(size),
        num_warps=1,
    )
