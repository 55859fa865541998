from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling, Source
from draftgate.verify.sampling import entropy, total_variation


class FSD(Rule):
    """Fuzzy speculative decoding: accepts any token where the two distributions are close."""

    name = "fsd"
    divergence: Literal["js", "kl", "tv"] = "js"
    threshold: float = Field(0.26, ge=0)

    @staticmethod
    def judge(block: Block, divergence: Tensor, threshold: Tensor) -> Ruling:
        target_probs, draft_probs = block.target.raw_probs, block.draft.raw_probs
        mixture = (target_probs + draft_probs) / 2
        js = entropy(mixture) - (entropy(target_probs) + entropy(draft_probs)) / 2
        kl = (target_probs * (block.target.raw_log_probs - block.draft.raw_log_probs)).sum(-1)
        tv = total_variation(target_probs, draft_probs)
        distance = torch.where(divergence == 0, js, torch.where(divergence == 1, kl, tv))
        return Ruling(distance <= threshold, recovery=Source.TARGET)
