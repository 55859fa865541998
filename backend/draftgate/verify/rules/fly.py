import math

from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling, Source
from draftgate.verify.sampling import entropy


class FLy(Rule):
    """Accepts a mismatch where the target is unsure and agrees with the next `window` drafts."""

    name = "fly"
    threshold: float = Field(0.1, ge=0, le=1)
    window: int = Field(0, ge=0)

    @staticmethod
    def judge(block: Block, threshold: Tensor, window: Tensor) -> Ruling:
        target_probs = block.target.soft_probs
        unsure = entropy(target_probs) / math.log(target_probs.shape[-1]) >= threshold
        last = block.slots + window.long()
        misses = (~block.matches).cumsum(1)
        misses_by_last = misses.gather(1, last.clamp(max=len(block.slots) - 1))
        clean = (last < block.k) & (misses_by_last == misses)
        return Ruling(block.matches | (unsure & clean), recovery=Source.TARGET)
