from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.rule import Rule, Ruling

LEAST_FACTOR = 1e-3  # under it, rounding in the sums could overstate a credit


class Bounded(Rule):
    """No set of answers is more than e^budget times as likely as under the target alone.

    A slot lifts no token's chance above `lift` times the target's, and a ledger is charged the log of
    what the emitted token's was lifted by. The acceptance step is mentored decoding's (Tran-Thien).
    """

    name = "bounded"
    judges_guesses = keeps_ledger = True
    budget: float = Field(2, ge=0)
    max_lift: float = Field(1.5, ge=1)
    pace: float = Field(1, gt=0, le=1)  # the share of what is left that one token may spend

    @staticmethod
    def judge(block: Block, budget: Tensor, max_lift: Tensor, pace: Tensor) -> Ruling:
        # Inside a block only the debits count. They need no sum over the vocabulary.
        left, lifts = budget - block.spent, []
        for lossless, eta in zip(
            block.lossless.split(1, 1), block.draft_leniency.split(1, 1), strict=True
        ):
            lifts.append(torch.minimum(max_lift, (pace * left.clamp(min=0)).exp()))
            left = left - (eta * (torch.minimum(lifts[-1], 1 / lossless) - 1)).log1p()
        lift = torch.cat(lifts, 1)
        return Ruling((lift * block.lossless).clamp(max=1), charges=partial(_charges, block, lift))


def _charges(block: Block, lift: Tensor, tokens: Tensor) -> Tensor:
    """lift, tokens: [rows, slots]. The log of each token's chance of being emitted, over the target's."""
    target_probs, draft_probs = block.target.probs, block.draft.probs
    if target_probs is None or draft_probs is None:
        return torch.zeros_like(lift)
    lifts = torch.where(block.openers, 1, lift[..., None])
    rejected, strictly = (
        (draft_probs - each * target_probs).clamp(min=0).sum(-1) for each in (lifts, 1)
    )
    ratio = block.draft.prob_of(tokens) / block.target.prob_of(tokens)
    # Only a token that the draft favours is lifted. The others lose what is no longer recovered.
    lifted = torch.minimum(ratio, torch.where(block.openers[tokens], 1, lift))
    lowered = ratio + (1 - ratio) * (rejected / strictly).nan_to_num(nan=1)
    factor = torch.where(ratio > 1, lifted, lowered)
    return (1 - block.leniency + block.leniency * factor).clamp(min=LEAST_FACTOR).log()
