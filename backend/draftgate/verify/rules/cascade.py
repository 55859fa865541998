from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling, Source
from draftgate.verify.sampling import total_variation


class Cascade(Rule):
    """Speculative cascades: the draft answers, except where it defers to the target."""

    name = "cascade"
    needs_draft_bonus = True
    deferral: Literal["chow", "diff", "opt"] = "chow"
    threshold: float = Field(0.36, ge=0)

    @staticmethod
    def judge(block: Block, deferral: Tensor, threshold: Tensor) -> Ruling:
        target_probs, draft_probs = block.target.soft_probs, block.draft.soft_probs
        confidence = target_probs.amax(-1)
        chow = 1 - threshold
        diff = confidence - threshold
        opt = confidence - threshold * total_variation(target_probs, draft_probs)
        bar = torch.where(deferral == 0, chow, torch.where(deferral == 1, diff, opt))
        defers = draft_probs.amax(-1) < bar
        return Ruling(
            torch.where(defers, block.lossless, 1),
            bonus=torch.where(defers, Source.TARGET, Source.DRAFT),
        )
