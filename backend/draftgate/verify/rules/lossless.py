from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling


class Lossless(Rule):
    """Speculative sampling: the output is distributed exactly as the target's."""

    name = "lossless"

    @staticmethod
    def judge(block: Block) -> Ruling:
        return Ruling(block.lossless)
