"""What a rule sees of a round."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from draftgate.verify.sampling import Scores, entropy, pick

# (hidden: [rows, slots, hidden] or None, scalars: [rows, slots, 2]) to probabilities [rows, slots]
PivotScorer = Callable[[Tensor | None, Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    """The drafted tokens and both models' scores.

    A row with k drafts has its bonus at slot k. What its later slots hold is never used.
    """

    tokens: Tensor  # [rows, slots]
    k: Tensor  # [rows, 1]
    target: Scores
    draft: Scores
    leniency: Tensor  # [rows, slots], the correction's eta
    openers: Tensor  # [vocab] bool: tokens that open a tool call, and so are never relaxed
    spent: Tensor  # [rows, 1], by each request's ledger before this round
    hidden: Tensor | None = None  # [rows, slots, hidden], the target's state at each draft token
    pivot_scorer: PivotScorer | None = None

    @cached_property
    def slots(self) -> Tensor:
        """[slots], counted from 0."""
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @cached_property
    def draft_leniency(self) -> Tensor:
        """[rows, slots]: `leniency`, but 0 where the draft token opens a tool call."""
        return self.leniency.masked_fill(self.openers[self.tokens], 0)

    @cached_property
    def matches(self) -> Tensor:
        """[rows, slots]: the draft token is the target's argmax."""
        return self.tokens == self.target.best

    @cached_property
    def lossless(self) -> Tensor:
        """[rows, slots]: min(1, q(x) / p(x)), the chance that lossless verification accepts."""
        ratio = self.target.prob_of(self.tokens) / self.draft.prob_of(self.tokens)
        return ratio.nan_to_num(nan=0).clamp(max=1)

    @cached_property
    def target_log_prob(self) -> Tensor:
        """[rows, slots]: the target's raw log-probability of the draft token."""
        return pick(self.target.raw_log_probs, self.tokens)

    @cached_property
    def pivot_scalars(self) -> Tensor:
        """[rows, slots, 2]: the target's raw entropy, and its raw probability of the draft token."""
        return torch.stack([entropy(self.target.raw_probs), self.target_log_prob.exp()], -1)
