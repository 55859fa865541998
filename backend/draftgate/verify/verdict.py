"""One round's verdict for a batch of mixed verifiers: which drafts stand, and what follows them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.race import draw
from draftgate.verify.rule import Rule, Source
from draftgate.verify.sampling import pick


class Origin(IntEnum):
    ACCEPTED = 0  # a draft that lossless verification takes with the same random number
    RELAXED = 1  # any token that lossless verification would not have given
    RECOVERED = 2  # drawn in place of a rejected draft
    BONUS = 3  # drawn after every draft stood


@dataclass(frozen=True)
class BatchRules:
    rules: dict[type[Rule], int]  # those that some row uses, each with its number
    choice: Tensor  # [rows, 1], the number of each row's
    rule_params: Tensor  # [rows, parameters]


class Uniforms(NamedTuple):
    """Independent uniforms on [0, 1), each [rows, slots]."""

    accept: Tensor
    component: Tensor  # chooses between the rule's distribution and the lossless one
    token: Tensor


class Verdict(NamedTuple):
    tokens: Tensor  # [rows, slots]: the accepted drafts, one drawn token, then -1
    origins: Tensor  # [rows, slots]
    charges: Tensor  # [rows, slots], to the request's ledger
    failed: Tensor  # [rows, 1] bool: the last token is void, as the target gave no distribution


def decide(block: Block, verifiers: BatchRules, uniforms: Uniforms) -> Verdict:
    drafted = block.slots < block.k
    lossless_source = torch.where(drafted, Source.RESIDUAL, Source.TARGET)
    accept, source, ledgers = block.lossless, lossless_source, []
    for rule, number in verifiers.rules.items():
        ruling = rule.rule_on(block, verifiers.rule_params)
        chosen = verifiers.choice == number
        accept = torch.where(chosen, ruling.accept.float(), accept)
        source = torch.where(chosen, torch.where(drafted, ruling.recovery, ruling.bonus), source)
        ledgers += [(chosen, ruling.charges)] if ruling.charges else []

    accept = torch.lerp(block.lossless, accept, block.draft_leniency)
    source_leniency = torch.where(drafted, block.draft_leniency, block.leniency)
    source = torch.where(uniforms.component < source_leniency, source, lossless_source)

    # Without a usable draft there is nothing to lean towards, whatever the rule says.
    target_alone = (block.k == 0) | (block.draft.broken & (drafted | (source == Source.DRAFT)))
    source = source.masked_fill(target_alone, Source.TARGET)
    lossless_source = lossless_source.masked_fill(target_alone, Source.TARGET)

    banned = pick(block.target.adjusted, block.tokens) == -torch.inf
    eligible = drafted & ~(target_alone | banned | block.target.broken)
    stands = toss(accept.masked_fill(~eligible, 0), uniforms.accept)
    last = (~stands).int().argmax(1, keepdim=True)  # the bonus slot never stands

    sources = torch.cat([source.gather(1, last), lossless_source.gather(1, last)], 1)
    drawn, lossless_drawn = _draw_at(block, last, sources, uniforms.token).split(1, dim=1)
    ending = torch.where(last == block.k, Origin.BONUS, Origin.RECOVERED)
    strictly_stands = eligible & (uniforms.accept < block.lossless)
    kept = torch.where(strictly_stands, Origin.ACCEPTED, Origin.RELAXED)

    # A rule's own draw must not open a call. What lossless verification gives takes its place.
    opens, stood = block.openers[drawn], strictly_stands.gather(1, last)
    ending = ending.masked_fill(~opens & (drawn != lossless_drawn), Origin.RELAXED)
    ending = ending.masked_fill(opens & stood, Origin.ACCEPTED)
    drawn = drawn.where(~opens, block.tokens.gather(1, last).where(stood, lossless_drawn))

    tokens, charges = block.tokens.scatter(1, last, drawn), torch.zeros_like(accept)
    for chosen, charge in ledgers:
        charges = charge(tokens).where(chosen & drafted & ~target_alone, charges)
    return Verdict(
        tokens.masked_fill(block.slots > last, -1),
        kept.scatter(1, last, ending),
        charges,
        block.target.broken.gather(1, last),
    )


def toss(chances: Tensor, uniforms: Tensor) -> Tensor:
    """chances, uniforms: [rows, slots]."""
    return uniforms < chances


def _draw_at(block: Block, slot: Tensor, sources: Tensor, uniforms: Tensor) -> Tensor:
    """slot: [rows, 1]; sources: [rows, n]; uniforms: [rows, slots]. One draw from each source."""
    best = block.target.best.gather(1, slot)
    if block.target.probs is None or block.draft.probs is None:
        return torch.where(sources == Source.DRAFT, block.draft.best.gather(1, slot), best)
    target_probs = block.target.probs.take_along_dim(slot[..., None], 1)
    draft_probs = block.draft.probs.take_along_dim(slot[..., None], 1)
    residual = (target_probs - draft_probs).clamp(min=0)
    from_residual = (sources == Source.RESIDUAL) & (residual.sum(-1) > 0)
    weights = torch.where((sources == Source.DRAFT)[..., None], draft_probs, target_probs)
    weights = torch.where(from_residual[..., None], residual, weights)
    return torch.where(sources == Source.ARGMAX, best, draw(weights, uniforms.gather(1, slot)))
