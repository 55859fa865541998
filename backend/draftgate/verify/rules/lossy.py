from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling


class Lossy(Rule):
    """Adds `epsilon` to every token's chance, so it is random even when the request is greedy."""

    name = "lossy"
    epsilon: float = Field(0.3, ge=0, le=1)

    @staticmethod
    def judge(block: Block, epsilon: Tensor) -> Ruling:
        return Ruling((block.lossless + epsilon).clamp(max=1))
