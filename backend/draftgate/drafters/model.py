"""A small model with the target's tokenizer, run one step for each draft."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftgate.base.arrays import Arrays, on_device, table
from draftgate.drafters.protocol import Drafter, Followed, Kit, Proposal
from draftgate.runners.pages import Extent, Holding, PagePool
from draftgate.runners.protocol import DRAFT_STEP_WIDTH, Batch, Want
from draftgate.runners.timing import Curve, measure_curve, measure_prefill
from draftgate.verify.referee import Referee

_USUAL_RISK = 0.3


class DraftModel(Drafter):
    name = "model"
    has_distribution = needs_draft_model = True
    cache: PagePool

    def __init__(self, kit: Kit) -> None:
        runner = kit.draft
        assert runner is not None
        self._runner, self._prefill_tokens = runner, kit.prefill_tokens
        self.cache = PagePool(runner.capacity, kit.prefix_reuse)
        self.stops_early = runner.device.type == "cpu"  # on a GPU, each look would stall the round
        self._holdings: dict[Followed, Holding] = {}
        self._reusable: dict[Followed, int] = {}  # asked once, since it hashes the whole prompt
        self._steps, self._token_seconds = Curve({1: 0}), 0.0

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return [_USUAL_RISK] * min(most, self._runner.capacity.context - len(sequence.tokens))

    def reserve(self, sequence: Followed) -> bool:
        if sequence not in self._holdings:
            self._holdings[sequence] = Holding(sequence.tokens, sequence.salt)
            self.cache.adopt_prefix(self._holdings[sequence])
        return self.cache.grow(self._holdings[sequence], len(sequence.tokens) + sequence.k)

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        holdings = [self._holdings[each] for each in sequences]
        if chunks := self.cache.chunks(holdings, self._prefill_tokens, DRAFT_STEP_WIDTH):
            self._runner.forward(Batch.reading(chunks, self._runner.device), Want.NONE)
            self.cache.filled(chunks)
        return {each for each in sequences if self._holdings[each].unread > DRAFT_STEP_WIDTH}

    def propose(self, rows: list[Followed | None], referee: Referee) -> Proposal:
        holdings = [self._holdings[row] if row else Holding([]) for row in rows]
        k = np.array([row.k if row else 0 for row in rows])
        bonus = np.array([bool(row and row.needs_draft_bonus) for row in rows])
        pages, device = table([each.pages for each in holdings]), self._runner.device
        unread = table([each.tokens[each.computed :] for each in holdings])
        inputs = on_device({"tokens": unread, "pages": pages} | _steps(holdings, k, bonus), device)
        extent = Extent.of(pages, max(len(each.tokens) for each in holdings) + int(k.max()))
        patience = _Patience(rows) if any(row and row.stakes for row in rows) else None

        drafts = torch.zeros(len(rows), k.max() + 1, dtype=torch.int64, device=device)
        tokens, step = inputs["tokens"], 0
        while step < (k + bonus).max():
            live = inputs["counts"][step]
            batch = Batch(tokens, inputs["starts"][step], live, inputs["pages"], extent)
            logits = self._runner.forward(batch, Want.LAST).logits
            referee.score_draft(logits, drafts, step, live)
            if step < k.max():
                referee.draw_draft(drafts, step, live)
            tokens, step = drafts[:, step, None], step + 1
            if patience and step < k.max():
                # This slot stays whatever it holds. Only the next one is given up.
                hopeless = patience.is_spent(referee.confidence(logits).numpy(), step)
                k = np.where(hopeless, np.minimum(k, step), k)
                inputs |= on_device(_steps(holdings, k, bonus), device)
        return Proposal(drafts[:, : k.max()], inputs["k"])

    def commit(self, sequence: Followed, added: int) -> None:
        length = len(sequence.tokens)
        fed = length - added + sequence.k + sequence.needs_draft_bonus - 1
        self.cache.advance(self._holdings[sequence], min(fed, length - 1))

    def release(self, sequence: Followed) -> None:
        self._reusable.pop(sequence, None)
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
        return max(self._steps(1), unread * self._token_seconds) if unread > DRAFT_STEP_WIDTH else 0


def _steps(holdings: list[Holding], k: NDArray[Any], bonus: NDArray[Any]) -> Arrays:
    """k, bonus: [rows]. Each step's starts and counts, [steps, rows], so that no step waits for them."""
    counts = (np.arange(k.max() + 1)[:, None] < k + bonus).astype(np.int64)
    counts[0] = [each.unread for each in holdings]
    starts = np.array([each.computed for each in holdings]) + counts.cumsum(0) - counts
    return {"starts": starts, "counts": counts, "k": k}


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
