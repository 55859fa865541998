"""Launches the kernels: four for each draft step, and at most seven for the verdict."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.verify.brief import Brief
from draftgate.verify.fused import drawing, ledger, rules, scoring, verdict
from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View
from draftgate.verify.referee import BY_SLOT, Referee

_COMPARING = {"fsd", "cascade"}


class FusedReferee(Referee):
    """Every slot of its brief must be verified: it does not serve a drafter that stops early."""

    def __init__(self, brief: Brief, tile: int = 4096, group: int = 64) -> None:
        """A program reads a tile of so many ids. Top-k and top-p skip them in groups of so many."""
        super().__init__(brief)
        vocab, host = brief.house.vocab_size, brief.host
        self._tile, self._group = min(tile, max(group, next_power_of_2(vocab))), group
        self._tiles = cdiv(vocab, self._tile)
        self._tiling = {"VOCAB": vocab, "TILE": self._tile, "GROUP": group}
        self._joining = {"TILES": self._tiles, "TILE_BLOCK": next_power_of_2(self._tiles)}
        self._draft_stride = cdiv(vocab, group) * group
        self._adjusts = bool(host.penalised.any() or host.banned_until.any() or brief.steered)
        self._samples, self._cuts = not host.greedy.all(), bool(brief.cutting.any())
        self._heats = self._empty(brief.rows, self._tiles, f.SOURCES.value, 2)
        self._draft: View | None = None

    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        if self._draft is None:
            shape = self.brief.rows, self.brief.slots, self._draft_stride
            self._draft = self._view(logits.new_empty(shape))
        self._score(logits.contiguous(), self._draft, drafts, slot, live, keep=True)

    def draw_draft(self, drafts: Tensor, slot: int, live: Tensor) -> None:
        brief, view = self.brief, self._draft
        assert view is not None
        if self._samples:
            drawing.race_draft[(brief.rows, self._tiles)](
                *(view, self._heats, brief.settings, brief.uniforms, live),
                *(brief.slots, slot),
                STRIDE=self._draft_stride,
                **self._tiling,
            )
        drawing.take_draft[(brief.rows,)](
            *(view.statistics, self._heats, brief.settings, live, drafts, drafts.stride(0)),
            *(brief.slots, slot),
            **self._joining,
            num_warps=1,
        )

    def verdict(
        self, logits: Tensor, hidden: Tensor | None, drafts: Tensor, counts: Tensor
    ) -> Tensor:
        brief, (rows, slots, stride) = self.brief, logits.shape
        assert slots == brief.slots
        target = self._view(logits.contiguous())
        self._score(target.logits, target, drafts, 0, counts, keep=False)
        views = target, self._draft or target  # no row reads a draft that is absent
        strides = {"STRIDE": stride, "DRAFT_STRIDE": self._draft_stride}
        drafted, vocab = (drafts, drafts.stride(0), slots), brief.house.vocab_size

        distances = self._empty(rows, slots, self._tiles)
        if any(rule.name in _COMPARING for rule in brief.rules):
            rules.compare[(rows, slots, self._tiles)](
                *(*views, distances, brief.settings, brief.numbers, counts, slots),
                **strides,
                VOCAB=vocab,
                TILE=self._tile,
            )
        scalars = target.statistics[..., f.RAW_ENTROPY.value : f.DRAFT_PROB.value + 1]
        endings = self._empty(rows, f.ENDING.value, dtype=torch.int32)
        columns, openers = len(BY_SLOT) * slots + 2, brief.house.openers
        packed = self._empty(rows, columns, dtype=torch.float64)
        verdict.judge[(rows,)](
            *(*views, distances, self._pivots(hidden, scalars), endings, packed),
            *(brief.settings, brief.numbers, brief.uniforms, brief.masks.forced, openers, counts),
            *(*drafted, columns),
            **strides,
            **self._joining,
            VOCAB=vocab,
        )
        if self._samples:
            drawing.race_ending[(rows, self._tiles)](
                *(*views, self._heats, endings, brief.settings, brief.uniforms, *drafted),
                **strides,
                **self._tiling,
            )
        sums = self._empty(rows, slots, self._tiles, 2)
        if self._samples and any(rule.keeps_ledger for rule in brief.rules):
            ledger.excess[(rows, slots, self._tiles)](
                *(*views, sums, endings, brief.settings, openers, counts, *drafted),
                **strides,
                **self._tiling,
            )
        verdict.conclude[(rows,)](
            *(*views, self._heats, sums, endings, packed, brief.settings, openers, counts),
            *(*drafted, columns),
            **strides,
            **self._joining,
            num_warps=1,
        )
        if not brief.rejections:
            return packed
        last = endings[:, f.LAST.value, None, None].long()
        features = drafts[..., None], scalars, None if hidden is None else hidden.roll(-1, dims=1)
        at_last = (each.take_along_dim(last, 1)[:, 0] for each in features if each is not None)
        return torch.cat([packed, *at_last], 1)

    def _score(
        self, source: Tensor, view: View, drafts: Tensor, first_slot: int, live: Tensor, keep: bool
    ) -> None:
        """source: [rows, n, head rows], of which a row's first live: [rows] are real."""
        brief, (rows, steps, source_stride) = self.brief, source.shape
        parts = self._empty(rows, steps, self._tiles, f.STATISTICS.value)
        tiling = self._tiling | {"STRIDE": view.logits.shape[2]}
        scoring.survey[(rows, steps, self._tiles)](
            *(source, view, parts, brief.settings),
            *(brief.biases, brief.masks.bits, brief.uses, brief.banned, live),
            *(drafts, drafts.stride(0), brief.banned.shape[1], brief.slots, first_slot),
            SOURCE_STRIDE=source_stride,
            KEEP=keep,
            **tiling,
            num_warps=8,
        )
        cutting = rows * steps * self._cuts
        chosen_groups = self._empty(cutting, view.groups.shape[2], dtype=torch.int32)
        survivors = self._empty(cutting, brief.house.vocab_size)
        scoring.settle[(rows, steps)](
            *(view, parts, chosen_groups, survivors, brief.settings, live),
            *(drafts, drafts.stride(0), brief.slots, first_slot),
            TILE_BLOCK=self._joining["TILE_BLOCK"],
            **tiling,
            num_warps=8,
        )

    def _pivots(self, hidden: Tensor | None, scalars: Tensor) -> Tensor:
        """hidden: [rows, slots, size]; scalars: [rows, slots, 2]. Only PAD's rows are filled."""
        pivots, rows = self._empty(*scalars.shape[:2]), self.brief.pivot_rows
        if len(rows):
            assert self.brief.house.pivot_scorer is not None
            # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
            states = None if hidden is None else hidden[rows, 1:]
            pivots[rows, :-1] = self.brief.house.pivot_scorer(states, scalars[rows, :-1])
        return pivots

    def _view(self, logits: Tensor) -> View:
        """logits: [rows, slots, stride]."""
        rows, slots, stride = logits.shape
        return View(
            logits,
            self._empty(rows * self._adjusts, slots, stride),
            self._empty(rows, slots, self._tiles * self._tile // self._group),
            self._empty(rows, slots, f.STATISTICS.value),
        )

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.brief.settings.new_empty(shape, dtype=dtype)
