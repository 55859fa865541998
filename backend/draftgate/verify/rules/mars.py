import torch
from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling, Source
from draftgate.verify.sampling import pick


class MARS(Rule):
    """Accepts the target's runner-up when its logit is nearly the winner's."""

    name = "mars"
    threshold: float = Field(0.945, ge=0, le=1)

    @staticmethod
    def judge(block: Block, threshold: Tensor) -> Ruling:
        logits, best = block.target.adjusted, block.target.best
        first = pick(logits, best)
        second, runner_up = logits.scatter(-1, best[..., None], -torch.inf).max(-1)
        # Between two negative logits the ratio is above 1, however far apart they are.
        close = (block.tokens == runner_up) & (first > 0) & (second / first > threshold)
        return Ruling(block.matches | close, recovery=Source.ARGMAX, bonus=Source.ARGMAX)
