from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling, Source


class BiLD(Rule):
    """Big Little Decoder: keeps a confident draft unless it surprises the target."""

    name = "bild"
    fallback: float = Field(0.28, ge=0, le=1)
    rollback: float = Field(2, ge=0)

    @staticmethod
    def judge(block: Block, fallback: Tensor, rollback: Tensor) -> Ruling:
        confident = block.draft.raw_probs.amax(-1) >= fallback
        tolerated = (-block.target_log_prob <= rollback) | block.matches
        return Ruling(confident & tolerated, recovery=Source.ARGMAX, bonus=Source.ARGMAX)
