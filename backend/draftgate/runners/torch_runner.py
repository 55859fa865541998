"""A decoder over a paged KV cache, in torch."""

import torch
from torch import Tensor

from draftgate.engine.pages import Capacity
from draftgate.model.decoder import Decoder
from draftgate.model.ops import PAGE_SIZE, Layout, Ops
from draftgate.runners.protocol import Batch, Output, Want


class TorchRunner:
    def __init__(
        self,
        decoder: Decoder,
        ops: Ops,
        cache_tokens: int,
        context: int,
        taps: tuple[int, ...] = (),
    ) -> None:
        shape = decoder.architecture
        self.device = decoder.final_norm.device
        self.capacity = Capacity(PAGE_SIZE, -(-cache_tokens // PAGE_SIZE), context)
        self.capturable = ops.capturable
        self._decoder, self._ops, self._taps = decoder, ops, taps
        self._rope = shape.rope_table(context).to(self.device)
        # Left uninitialised: attention reads only what was written, and the CPU commits it lazily.
        self._cache = decoder.final_norm.new_empty(
            shape.layers, 2 * shape.kv_heads, self.capacity.pages * PAGE_SIZE, shape.head_size
        )

    def bytes_read(self, cached_tokens: int) -> int:
        return self._decoder.step_bytes + cached_tokens * self._cache[:, :, 0].nbytes

    def forward(self, batch: Batch, want: Want) -> Output:
        rows, width = batch.tokens.shape
        column = torch.arange(width, device=self.device)
        real = column < batch.counts[:, None]
        positions = (batch.starts[:, None] + column) * real
        cells = batch.pages.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        flat = [batch.tokens, positions, cells.masked_fill(~real, -1)]

        # A graph needs fixed shapes, so it carries the padding along. Otherwise padding is dropped.
        padded = self.capturable and want is not Want.NONE
        if padded:
            tokens, positions, cells = (each.flatten() for each in flat)
            firsts = torch.arange(0, rows * width, width, device=self.device)
        else:
            tokens, positions, cells = (each[real] for each in flat)
            firsts = batch.counts.cumsum(0) - batch.counts
        layout = Layout(
            self._rope[positions], cells, firsts, batch.starts, batch.counts, batch.pages, width
        )
        taps = self._taps if want is Want.ALL else ()
        states, tapped = self._decoder(tokens, layout, self._cache, self._ops, taps)

        if want is Want.NONE:
            return Output(states.new_empty(rows, 0, 0))
        if want is Want.LAST:
            if not (padded and width == 1):
                states = states[(firsts + batch.counts - 1).clamp(min=0)]
            return Output(self._decoder.head(states)[:, None])
        logits = _by_row(self._decoder.head(states), real)
        return Output(logits, None if tapped is None else _by_row(tapped, real))


def _by_row(flat: Tensor, real: Tensor) -> Tensor:
    """flat: [tokens, size], with or without the padding; real: [rows, width] bool."""
    if len(flat) == real.numel():
        return flat.unflatten(0, real.shape)
    result = flat.new_zeros(*real.shape, flat.shape[1])
    result[real] = flat
    return result
