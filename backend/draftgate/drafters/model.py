"""A small model with the target's tokenizer, run one step for each draft."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftgate.base.arrays import Arrays, on_device, table
from draftgate.drafters.protocol import Drafter, Followed, Kit, Proposal
from draftgate.runners.pages import Extent, Holding, PagePool
from draftgate.runners.protocol import DRAFT_STEP_WIDTH, Batch, Want
from draftgate.runners.timing import Curve, measure_curve, measure_prefill
from draftgate.verify.brief import Brief
from draftgate.verify.referee import Referee

_USUAL_RISK = 0.3


class DraftModel(Drafter):
    name = "model"
    has_distribution = needs_draft_model = True
    cache: PagePool
    _step_width = DRAFT_STEP_WIDTH
    _skips_forced = True

    def __init__(self, kit: Kit) -> None:
        runner = kit.draft
        assert runner is not None
        self._runner, self._prefill_tokens = runner, kit.prefill_tokens
        self.cache = PagePool(runner.capacity, kit.prefix_reuse)
        self.stops_early = runner.device.type == "cpu"  # on a GPU, each look would stall the round
        self._holdings: dict[Followed, Holding] = {}
        self._reusable: dict[Followed, int] = {}  # asked once, since it hashes the whole prompt
        self._read: dict[Followed, int] = {}  # its tokens and drafts that the last round fed
        self._blank: Tensor | None = None  # [0, 1, head rows], in the dtype of its logits
        self._steps, self._token_seconds = Curve({1: 0}), 0.0

    def risks(self, sequence: Followed, most: int) -> list[float]:
        slots = min(most, self._runner.capacity.context - len(sequence.tokens))
        forced = len(sequence.constraint.forced()) if sequence.constraint else 0
        return [0 if slot < forced else _USUAL_RISK for slot in range(slots)]

    def reserve(self, sequence: Followed) -> bool:
        if sequence not in self._holdings:
            self._holdings[sequence] = Holding(sequence.tokens, sequence.salt)
            self.cache.adopt_prefix(self._holdings[sequence])
        return self.cache.grow(self._holdings[sequence], len(sequence.tokens) + sequence.k)

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        holdings = [self._holdings[each] for each in sequences]
        for holding in holdings:
            if holding.unread > self._step_width:  # another may have read its prefix meanwhile
                self.cache.adopt_prefix(holding)
        if chunks := self.cache.chunks(holdings, self._prefill_tokens, self._step_width):
            self._runner.forward(Batch.reading(chunks, self._runner.device), Want.NONE)
            self.cache.filled(chunks)
        return {each for each in sequences if self._holdings[each].unread > self._step_width}

    def propose(self, rows: list[Followed | None], referee: Referee) -> Proposal:
        holdings = [self._holdings[row] if row else Holding([]) for row in rows]
        k = np.array([row.k if row else 0 for row in rows])
        bonus = np.array([bool(row and row.needs_draft_bonus) for row in rows])
        pages, device = table([each.pages for each in holdings]), self._runner.device
        unread = table([each.tokens[each.computed :] for each in holdings])
        inputs = on_device({"tokens": unread, "pages": pages} | _steps(holdings, k, bonus), device)
        extent = Extent.of(pages, max(len(each.tokens) for each in holdings) + int(k.max()))
        patience = _Patience(rows) if any(row and row.stakes for row in rows) else None
        masked = any(row and row.constraint for row in rows)
        feed = _MaskedFeed(holdings, referee.brief, inputs["pages"], extent) if masked else None

        drafts = torch.zeros(len(rows), k.max() + 1, dtype=torch.int64, device=device)
        tokens, step = inputs["tokens"], 0
        while step < (k + bonus).max():
            live = inputs["counts"][step]
            batch: Batch | None = Batch(
                tokens, inputs["starts"][step], live, inputs["pages"], extent
            )
            if feed:
                batch = feed.next(drafts[:, :step], k + bonus > step, self._widest(referee.brief))
            logits = self._logits(batch, len(rows))
            referee.score_draft(logits, drafts, step, live)
            if step < k.max():
                referee.draw_draft(drafts, step, live)
            tokens, step = drafts[:, step, None], step + 1
            if patience and step < k.max():
                # This slot stays whatever it holds. Only the next one is given up.
                hopeless = patience.is_spent(referee.confidence(logits, step - 1).numpy(), step)
                k = np.where(hopeless, np.minimum(k, step), k)
                inputs |= on_device(_steps(holdings, k, bonus), device)
        read = feed.read if feed else [len(each.tokens) - 1 for each in holdings] + k + bonus
        self._read |= {row: int(count) for row, count in zip(rows, read, strict=True) if row}
        return Proposal(drafts[:, : k.max()], inputs["k"])

    def _widest(self, brief: Brief) -> int:
        """The most tokens that skipping forced slots may leave for one step to read."""
        if not self._skips_forced or self._blank is None:
            return 0
        # No runner takes more than a verify pass, and graphs exist for usual steps alone.
        return self._step_width if self._runner.capturable else brief.slots

    def _logits(self, batch: Batch | None, rows: int) -> Tensor:
        """Under a mask that allows one token, any logits will do."""
        if batch is None:
            assert self._blank is not None
            return self._blank.new_zeros(rows, *self._blank.shape[1:])
        logits = self._runner.forward(batch, Want.LAST).logits
        if self._blank is None:
            self._blank = logits.new_empty(0, *logits.shape[1:])
        return logits

    def commit(self, sequence: Followed, added: int) -> None:
        kept = min(self._read.pop(sequence), len(sequence.tokens) - 1)
        self.cache.advance(self._holdings[sequence], kept)

    def release(self, sequence: Followed) -> None:
        self._reusable.pop(sequence, None)
        self._read.pop(sequence, None)
        if holding := self._holdings.pop(sequence, None):
            self.cache.release(holding)

    def measure(self, max_batch_size: int) -> None:
        sizes = [(1 << power, 1) for power in range(max_batch_size.bit_length())]
        self._steps = measure_curve(self._runner, Want.LAST, sizes)
        self._token_seconds = measure_prefill(self._runner, self._prefill_tokens)

    def slot_seconds(self, rows: int) -> float:
        return self._steps(rows)

    def prefill_seconds(self, sequence: Followed) -> float:
        if sequence in self._holdings:
            read = self._holdings[sequence].computed
        elif (read := self._reusable.get(sequence, -1)) < 0:
            read = self._reusable[sequence] = self.cache.reusable(sequence.tokens, sequence.salt)
        unread = len(sequence.tokens) - read
        return max(self._steps(1), unread * self._token_seconds) if unread > self._step_width else 0


def _steps(holdings: list[Holding], k: NDArray[Any], bonus: NDArray[Any]) -> Arrays:
    """k, bonus: [rows]. Each step's starts and counts, [steps, rows], so that no step waits for them."""
    counts = (np.arange(k.max() + 1)[:, None] < k + bonus).astype(np.int64)
    counts[0] = [each.unread for each in holdings]
    starts = np.array([each.computed for each in holdings]) + counts.cumsum(0) - counts
    return {"starts": starts, "counts": counts, "k": k}


class _MaskedFeed:
    """The steps of a round with constraints, whose drafts the host must read one by one.

    A slot at which every row's token is forced takes no step: the next step reads that token too.
    """

    def __init__(
        self, holdings: list[Holding], brief: Brief, pages: Tensor, extent: Extent
    ) -> None:
        """pages: [rows, pages]."""
        self._holdings, self._brief, self._pages, self._extent = holdings, brief, pages, extent
        self.read = np.array([each.computed for each in holdings])

    def next(self, drafts: Tensor, live: NDArray[np.bool_], widest: int) -> Batch | None:
        """drafts: [rows, slots so far]; live: [rows]."""
        drafted, masks = drafts.tolist(), self._brief.masks
        masks.reach({row: drafted[row] for row in np.flatnonzero(live).tolist()})
        unread = [
            (each.tokens[read:] + own[max(0, read - len(each.tokens)) :]) * bool(alive)
            for each, own, read, alive in zip(self._holdings, drafted, self.read, live, strict=True)
        ]
        counts = np.array([len(each) for each in unread])
        if counts.max() < widest and masks.host_forced[live, drafts.shape[1]].all():
            return None
        sent = on_device(
            {"tokens": table(unread), "starts": self.read, "counts": counts}, drafts.device
        )
        self.read = self.read + counts
        return Batch.of(sent | {"pages": self._pages}, self._extent)


class _Patience:
    """Follows how likely each row's drafts are to stand, from the draft model's own confidence."""

    def __init__(self, rows: list[Followed | None]) -> None:
        # A good record makes up for low confidence, as under a lenient rule.
        self._doubt = np.array([min(row.doubt, 1) if row else 0 for row in rows])
        most = max(row.k for row in rows if row)
        self._stakes = table([row.stakes if row else [] for row in rows], most, np.float32)
        self._standing = np.ones(len(rows))

    def is_spent(self, confidence: NDArray[Any], slot: int) -> NDArray[np.bool_]:
        """confidence: [rows], at the slot before this one."""
        self._standing *= 1 - self._doubt * (1 - confidence)
        return self._standing * (1 - self._doubt * _USUAL_RISK) < self._stakes[:, slot]
