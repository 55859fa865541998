"""A decoder over a paged KV cache, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftgate.model.decoder import EVERY_TOKEN, Decoder
from draftgate.model.ops import PAGE_SIZE, Layout, Ops
from draftgate.runners.pages import Capacity
from draftgate.runners.protocol import Batch, Output, Want


class TorchRunner:
    def __init__(
        self,
        decoder: Decoder,
        ops: Ops,
        cache_tokens: int,
        context: int,
        taps: tuple[int, ...] = (),
        warm_tokens: int | None = None,
    ) -> None:
        shape = decoder.architecture
        self.device = decoder.final_norm.device
        warm = None if warm_tokens is None else warm_tokens // PAGE_SIZE
        self.capacity = Capacity(PAGE_SIZE, -(-cache_tokens // PAGE_SIZE), context, warm)
        self.capturable = ops.capturable
        self.mixes_prefill = not ops.capturable
        self._decoder, self._ops, self._taps = decoder, ops, taps
        self._rope = shape.rope_table(context).to(self.device)
        self._cache = ops.new_cache(shape, self.capacity.pages * PAGE_SIZE, decoder.final_norm)

    def bytes_read(self, cached_tokens: int) -> int:
        return self._decoder.step_bytes + cached_tokens * self._cache[:, :, 0].nbytes

    def forward(self, batch: Batch, want: Want) -> Output:
        rows, width = batch.tokens.shape
        # A graph needs fixed shapes, so it carries the padding along. Otherwise padding is dropped.
        padded = self.capturable and want is not Want.NONE
        tokens, layout = self._lay_out(_joined(batch), padded)

        wanted: Tensor | slice = EVERY_TOKEN
        if want is Want.NONE:
            wanted = slice(0)
        elif want is Want.LAST and not (padded and width == 1):
            wanted = (layout.firsts + layout.counts - 1)[-rows:].clamp(min=0)
        elif batch.prefill:
            wanted = slice(int(layout.firsts[-rows]), None)
        taps = self._taps if want is Want.ALL else ()
        states, tapped = self._decoder(tokens, layout, self._cache, self._ops, taps, wanted)

        if want is Want.NONE:
            return Output(states.new_empty(rows, 0, 0))
        logits = self._decoder.head(states)
        if want is Want.LAST:
            return Output(logits[:, None])
        return Output(_by_row(logits, batch), None if tapped is None else _by_row(tapped, batch))

    def _lay_out(self, batch: Batch, padded: bool) -> tuple[Tensor, Layout]:
        """The flat tokens, and where they stand."""
        rows, width = batch.tokens.shape
        column = torch.arange(width, device=self.device)
        real = column < batch.counts[:, None]
        positions = (batch.starts[:, None] + column) * real
        cells = batch.pages.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        if padded:
            flat = batch.tokens, positions, cells.masked_fill(~real, -1)
            tokens, positions, cells = (each.flatten() for each in flat)
            firsts = torch.arange(0, rows * width, width, device=self.device)
        else:
            tokens, positions, cells = torch.stack([batch.tokens, positions, cells])[:, real]
            firsts = batch.counts.cumsum(0) - batch.counts
        return tokens, Layout(
            self._rope[positions], cells, firsts, batch.starts, batch.counts, batch.pages, width
        )


def _joined(batch: Batch) -> Batch:
    """Its prefill's rows, and then its own. A layer writes the cache for all before any reads it,
    so one sequence may be in both."""
    first = batch.prefill
    if first is None:
        return batch

    def stacked(upper: Tensor, lower: Tensor) -> Tensor:
        width = max(upper.shape[1], lower.shape[1])
        return torch.cat([pad(each, (0, width - each.shape[1])) for each in (upper, lower)])

    return Batch(
        stacked(first.tokens, batch.tokens),
        torch.cat([first.starts, batch.starts]),
        torch.cat([first.counts, batch.counts]),
        stacked(first.pages, batch.pages),
    )


def _by_row(flat: Tensor, batch: Batch) -> Tensor:
    """flat: [tokens, size], with or without the padding. Returns [rows, width, size]."""
    rows, width = batch.tokens.shape
    if len(flat) == rows * width:
        return flat.unflatten(0, (rows, width))
    result = flat.new_zeros(rows, width, flat.shape[1])
    result[torch.arange(width, device=flat.device) < batch.counts[:, None]] = flat
    return result
