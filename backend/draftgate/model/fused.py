"""`ops.Ops` as fused GPU kernels. With cuBLAS's four products, a layer is nine launches."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.model import kernels
from draftgate.model.ops import PAGE_SIZE, HeadNorms, Layout, Ops

SMALLEST_DOT = 16  # tl.dot takes no shorter side
_GATE_BLOCK = 1024


class FusedOps(Ops):
    capturable = True

    def __init__(self, norm_eps: float) -> None:
        self._eps = norm_eps

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        tokens, size = residual.shape
        out = torch.empty_like(residual)
        kernels.add_norm[(tokens,)](
            residual,
            residual if update is None else update,
            weight,
            out,
            self._eps,
            SIZE=size,
            BLOCK=next_power_of_2(size),
            ADD=update is not None,
            num_warps=8 if size > 2048 else 4,
        )
        return out

    def attend(self, qkv: Tensor, norms: HeadNorms | None, cache: Tensor, layout: Layout) -> Tensor:
        tokens, all_heads, size = qkv.shape
        kv_heads = len(cache) // 2
        heads = all_heads - 2 * kv_heads
        kernels.rotate_and_cache[(tokens, all_heads)](
            qkv,
            *(norms or (qkv, qkv)),
            layout.rope,
            cache,
            layout.cells,
            self._eps,
            HEADS=heads,
            KV_HEADS=kv_heads,
            CELLS=cache.shape[1],
            HALF=size // 2,
            BLOCK=next_power_of_2(size // 2),
            NORM=norms is not None,
            num_warps=1,
        )
        out = qkv.new_empty(tokens, heads * size)
        self._mix(qkv, cache, layout, out)
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        tokens, size = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, size)
        kernels.gate[(tokens, cdiv(size, _GATE_BLOCK))](gate_up, out, SIZE=size, BLOCK=_GATE_BLOCK)
        return out

    def _mix(self, qkv: Tensor, cache: Tensor, layout: Layout, out: Tensor) -> None:
        """qkv, cache: as for `attend`, after the rotation; out: [tokens, heads * head_size]."""
        self._launch_attention(qkv, cache, layout, out, splits=1)

    def _launch_attention(
        self, qkv: Tensor, cache: Tensor, layout: Layout, out: Tensor, splits: int
    ) -> None:
        """As `_mix`. With several splits, out: [tokens * heads, splits, head_size + 1]."""
        kv_heads, size = len(cache) // 2, qkv.shape[2]
        heads = qkv.shape[1] - 2 * kv_heads
        pairs = layout.width * heads // kv_heads
        tile = min(64, max(SMALLEST_DOT, next_power_of_2(pairs)))
        kernels.attend[(len(layout.starts), kv_heads, cdiv(pairs, tile) * splits)](
            qkv,
            cache,
            out,
            layout.firsts,
            layout.starts,
            layout.counts,
            layout.pages,
            layout.pages.stride(0),
            size**-0.5,
            HEADS=heads,
            KV_HEADS=kv_heads,
            CELLS=cache.shape[1],
            SIZE=size,
            PAGE=PAGE_SIZE,
            BLOCK_SIZE=max(SMALLEST_DOT, next_power_of_2(size)),
            BLOCK_QUERIES=tile,
            BLOCK_KEYS=128 // qkv.element_size(),
            SPLITS=splits,
        )
