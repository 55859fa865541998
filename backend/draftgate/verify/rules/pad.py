import torch
from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling

USUAL_SIGMA = 0.5  # unless the head has its own


class PAD(Rule):
    """Pivot-aware decoding: overrides a rejection unless the token would spoil the result."""

    name = "pad"
    needs_pivot_head = True
    sigma: float = Field(USUAL_SIGMA, ge=0, le=1)
    min_target_prob: float = Field(1e-4, ge=0, le=1)

    @staticmethod
    def judge(block: Block, sigma: Tensor, min_target_prob: Tensor) -> Ruling:
        assert block.pivot_scorer is not None, "admission refuses pad without a head"
        harmless = block.pivot_scorer(block.hidden, block.pivot_scalars) < sigma
        plausible = block.target_log_prob.exp() >= min_target_prob
        return Ruling(torch.where(harmless & plausible, 1, block.lossless))
