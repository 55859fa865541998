"""Launches the kernels: four for each draft step, and at most seven for the verdict."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftgate.verify.fused import drawing, ledger, rules, scoring, verdict
from draftgate.verify.fused import fields as f
from draftgate.verify.fused.shared import View
from draftgate.verify.metadata import SamplingMetadata
from draftgate.verify.rejection_sampler import BY_SLOT, PlainRejectionSampler, RejectionSampler
from draftgate.verify.rules import RULES

_COMPARING = {"fsd", "cascade"}


class FusedRejectionSampler(RejectionSampler):
    """Every slot of its metadata must be verified: it does not serve a drafter that stops early.

    The rows whose rule has no kernel are verified again by the plain sampler, and take its verdict.
    """

    capturable = True
    plain_rules = frozenset(RULES.keys() - f.FUSED_RULES)

    def __init__(self, metadata: SamplingMetadata, tile: int = 4096, group: int = 64) -> None:
        """A program reads a tile of so many ids. Top-k and top-p skip them in groups of so many."""
        super().__init__(metadata)
        vocab, stages = metadata.config.vocab_size, metadata.stages
        self._tile, self._group = min(tile, max(group, next_power_of_2(vocab))), group
        self._tiles = cdiv(vocab, self._tile)
        self._tiling = {"VOCAB": vocab, "TILE": self._tile, "GROUP": group}
        self._joining = {"TILES": self._tiles, "TILE_BLOCK": next_power_of_2(self._tiles)}
        self._draft_stride = cdiv(vocab, group) * group
        self._adjusts = stages.penalties or stages.bans or metadata.steered
        self._samples, self._cuts = stages.sampling, bool(stages.rank_few or stages.rank_all)
        self._scratch = metadata.config.scratch
        self._winners = self._empty(metadata.rows, self._tiles, f.SOURCES.value, 2)
        self._draft: View | None = None
        plain = [number for rule, number in stages.rules.items() if rule.name in self.plain_rules]
        rows = self._plain_rows = [
            at for at, rule in enumerate(stages.rule_of_row) if rule in plain
        ]
        self._plain = PlainRejectionSampler(metadata.select(rows)) if rows else None

    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        if self._draft is None:
            shape = self.metadata.rows, self.metadata.slots, self._draft_stride
            self._draft = self._view("draft", self._scratch.take("draft logits", shape, logits))
        self._score(logits.contiguous(), self._draft, drafts, slot, live, keep=True)
        if self._plain:
            rows = self._plain_rows
            self._plain.score_draft(logits[rows], drafts[rows], slot, live[rows])

    def draw_draft(self, drafts: Tensor, slot: int, live: Tensor) -> None:
        metadata, view = self.metadata, self._draft
        assert view is not None
        if self._samples:
            drawing.race_draft[(metadata.rows, self._tiles)](
                *(view, self._winners, metadata.params, metadata.uniforms, live),
                *(metadata.slots, slot),
                STRIDE=self._draft_stride,
                **self._tiling,
            )
        drawing.take_draft[(metadata.rows,)](
            *(view.statistics, self._winners, metadata.params, live, drafts, drafts.stride(0)),
            *(metadata.slots, slot),
            **self._joining,
            num_warps=1,
        )

    def verdict(
        self, logits: Tensor, hidden: Tensor | None, drafts: Tensor, counts: Tensor
    ) -> Tensor:
        packed = self._fused_verdict(logits, hidden, drafts, counts)
        if self._plain:
            rows = self._plain_rows
            hidden = None if hidden is None else hidden[rows]
            packed[rows] = self._plain.verdict(logits[rows], hidden, drafts[rows], counts[rows])
        return packed

    def _fused_verdict(
        self, logits: Tensor, hidden: Tensor | None, drafts: Tensor, counts: Tensor
    ) -> Tensor:
        metadata, (rows, slots, stride) = self.metadata, logits.shape
        assert slots == metadata.slots
        target = self._view("target", logits.contiguous())
        self._score(target.logits, target, drafts, 0, counts, keep=False)
        views = target, self._draft or target  # no row reads a draft that is absent
        strides = {"STRIDE": stride, "DRAFT_STRIDE": self._draft_stride}
        drafted, vocab = (drafts, drafts.stride(0), slots), metadata.config.vocab_size

        distances = self._empty(rows, slots, self._tiles)
        if any(rule.name in _COMPARING for rule in metadata.stages.rules):
            rules.compare[(rows, slots, self._tiles)](
                *(*views, distances, metadata.params, metadata.rule_params, counts, slots),
                **strides,
                VOCAB=vocab,
                TILE=self._tile,
            )
        scalars = target.statistics[..., f.RAW_ENTROPY.value : f.DRAFT_PROB.value + 1]
        endings = self._empty(rows, f.ENDING.value, dtype=torch.int32)
        columns, openers = len(BY_SLOT) * slots + 2, metadata.config.openers
        packed = self._empty(rows, columns, dtype=torch.float64)
        verdict.judge[(rows,)](
            *(*views, distances, self._pivots(hidden, scalars), endings, packed),
            *(
                metadata.params,
                metadata.rule_params,
                metadata.uniforms,
                metadata.masks.forced,
                openers,
                counts,
            ),
            *(*drafted, columns),
            **strides,
            **self._joining,
            VOCAB=vocab,
        )
        if self._samples:
            drawing.race_ending[(rows, self._tiles)](
                *(*views, self._winners, endings, metadata.params, metadata.uniforms, *drafted),
                **strides,
                **self._tiling,
            )
        sums = self._empty(rows, slots, self._tiles, 2)
        if self._samples and any(rule.keeps_ledger for rule in metadata.stages.rules):
            ledger.excess[(rows, slots, self._tiles)](
                *(*views, sums, endings, metadata.params, openers, counts, *drafted),
                **strides,
                **self._tiling,
            )
        verdict.conclude[(rows,)](
            *(*views, self._winners, sums, endings, packed, metadata.params, openers, counts),
            *(*drafted, columns),
            **strides,
            **self._joining,
            num_warps=1,
        )
        if not metadata.describe_rejections:
            return packed
        last = endings[:, f.LAST.value, None, None].long()
        features = drafts[..., None], scalars, None if hidden is None else hidden.roll(-1, dims=1)
        at_last = (each.take_along_dim(last, 1)[:, 0] for each in features if each is not None)
        return torch.cat([packed, *at_last], 1)

    def _score(
        self, source: Tensor, view: View, drafts: Tensor, first_slot: int, live: Tensor, keep: bool
    ) -> None:
        """source: [rows, n, head rows], of which a row's first live: [rows] are real."""
        metadata, (rows, steps, source_stride) = self.metadata, source.shape
        tables = metadata.tables
        parts = self._empty(rows, steps, self._tiles, f.STATISTICS.value)
        tiling = self._tiling | {"STRIDE": view.logits.shape[2]}
        scoring.tile_statistics[(rows, steps, self._tiles)](
            *(source, view, parts, metadata.params),
            *(tables.biases, metadata.masks.bits, tables.uses, metadata.banned, live),
            *(drafts, drafts.stride(0), metadata.banned.shape[1], metadata.slots, first_slot),
            SOURCE_STRIDE=source_stride,
            KEEP=keep,
            **tiling,
            num_warps=8,
        )
        cutting = rows * steps * self._cuts
        chosen_groups = self._empty(cutting, view.groups.shape[2], dtype=torch.int32)
        survivors = self._scratch.take("survivors", (cutting, metadata.config.vocab_size), parts)
        scoring.merge_statistics[(rows, steps)](
            *(view, parts, chosen_groups, survivors, metadata.params, live),
            *(drafts, drafts.stride(0), metadata.slots, first_slot),
            TILE_BLOCK=self._joining["TILE_BLOCK"],
            **tiling,
            num_warps=8,
        )

    def _pivots(self, hidden: Tensor | None, scalars: Tensor) -> Tensor:
        """hidden: [rows, slots, size]; scalars: [rows, slots, 2]. Only PAD's rows are read."""
        pivots, scorer = self._empty(*scalars.shape[:2]), self.metadata.config.pivot_scorer
        if scalars.shape[1] > 1 and any(
            rule.needs_pivot_head for rule in self.metadata.stages.rules
        ):
            assert scorer is not None
            # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
            pivots[:, :-1] = scorer(None if hidden is None else hidden[:, 1:], scalars[:, :-1])
        return pivots

    def _view(self, model: str, logits: Tensor) -> View:
        """logits: [rows, slots, stride]."""
        rows, slots, stride = logits.shape
        adjusted = rows * self._adjusts, slots, stride
        return View(
            logits,
            self._scratch.take(f"{model} adjusted", adjusted, self.metadata.params),
            self._empty(rows, slots, self._tiles * self._tile // self._group),
            self._empty(rows, slots, f.STATISTICS.value),
        )

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.metadata.params.new_empty(shape, dtype=dtype)
