"""The seam between a round and its maths, and the plain torch that the fused kernels must match."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.metadata import FEW_CANDIDATES, PROMPT_USE, SamplingMetadata
from draftgate.verify.sampling import Bans, Cutoffs, Penalties, Sampler, Scores, pick, soft_probs
from draftgate.verify.schedule import DECISIVE, DICTATED, leniency, positions
from draftgate.verify.verdict import Origin, Uniforms, Verdict, Verifiers, decide

# What `RejectionSampler.verdict` gives for each slot. `counted` is what the token takes of the strict window.
BY_SLOT = ("tokens", "origins", "log_probs", "counted", "charges")


class RejectionSampler(ABC):
    """Draws one round's drafts, and then rules on them. It reads nothing back to the host.

    A slot is scored under `metadata.masks`, which must have reached it.
    """

    capturable: ClassVar[bool] = False  # a CUDA graph can hold it
    plain_rules: ClassVar[frozenset[str]] = frozenset()  # but not a round that has one of these

    def __init__(self, metadata: SamplingMetadata) -> None:
        self.metadata = metadata

    @abstractmethod
    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        """Keep a drafter's view of one slot, in the rows where live: [rows] is not 0.

        logits: [rows, 1, head rows]; drafts: [rows, slots], filled before this slot.
        """

    @abstractmethod
    def draw_draft(self, drafts: Tensor, slot: int, live: Tensor) -> None:
        """Fill that slot of drafts: [rows, slots] in the same rows, from the view that was just kept."""

    @abstractmethod
    def verdict(
        self, logits: Tensor, hidden: Tensor | None, drafts: Tensor, counts: Tensor
    ) -> Tensor:
        """logits: [rows, n, head rows] and hidden: [rows, n, size] are the target's, over each row's
        last token and drafts. counts: [rows] says how many of those are real. drafts: [rows, n].

        Returns one float64 tensor, for one host read. Its columns are n for each of `BY_SLOT`, and
        then `failed` and k, as in `Verdict`. If rejections are asked for, the draft at the
        last token's slot follows, with its two pivot scalars and its hidden state.
        """

    def confidence(self, logits: Tensor, slot: int) -> Tensor:
        """logits: [rows, 1, head rows]. Returns [rows]: the soft probability of the best token."""
        logits = self.metadata.masks.apply(
            logits[..., : self.metadata.config.vocab_size].float(), slot
        )
        return soft_probs(logits, self.metadata.columns.temperature).amax(-1)[:, 0].nan_to_num()


class PlainRejectionSampler(RejectionSampler):
    def __init__(self, metadata: SamplingMetadata) -> None:
        super().__init__(metadata)
        self._sampler = _sampler(metadata)
        self._steps: list[Scores] = []

    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        scores = self._sampler.score(logits, drafts[:, :slot])
        if slot == len(self._steps):
            self._steps.append(scores)
        else:  # another drafter has been here, for other rows
            self._steps[slot] = scores.where(live[:, None] > 0, self._steps[slot])

    def draw_draft(self, drafts: Tensor, slot: int, live: Tensor) -> None:
        drawn = self._steps[slot].draw(self.metadata.uniforms[:, slot, :1])[:, 0]
        drafts[:, slot] = drawn.where(live > 0, drafts[:, slot])

    def verdict(
        self, logits: Tensor, hidden: Tensor | None, drafts: Tensor, counts: Tensor
    ) -> Tensor:
        metadata, slots, k = self.metadata, drafts.shape[1], counts[:, None] - 1
        chance = Uniforms(*metadata.uniforms[:, :slots, 1:].unbind(-1))
        scores = self._sampler.score(logits, drafts[:, :-1])
        # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
        hidden = None if hidden is None else hidden.roll(-1, dims=1)
        counted = _counted(metadata, scores)
        rejected: list[Tensor] = []
        if slots == 1:
            token = scores.draw(chance.token)
            verdict = Verdict(token, torch.full_like(token, Origin.BONUS), token * 0, scores.broken)
        else:
            config, asked = metadata.config, metadata.columns
            position = positions(asked.since_armed, counted)
            eta = leniency(position, asked.strict_tokens, asked.exponent, asked.floor)
            block = Block(
                *(drafts, k, scores, self._draft_scores(drafts, scores)),
                leniency=eta.masked_fill(counted == DICTATED, 0),
                openers=config.openers,
                spent=asked.spent,
                hidden=hidden,
                pivot_scorer=config.pivot_scorer,
            )
            verdict = decide(
                block, Verifiers(metadata.stages.rules, asked.rule, metadata.numbers), chance
            )
            if metadata.rejections:
                rejected = _rejected(block, verdict)

        log_probs = torch.zeros_like(verdict.tokens)
        if metadata.stages.log_probs:
            log_probs = pick(scores.raw_log_probs, verdict.tokens.clamp(min=0))
            log_probs = log_probs.where(metadata.columns.reported > 0, 0)
        by_slot = verdict.tokens, verdict.origins, log_probs, counted, verdict.charges
        columns = *by_slot, verdict.failed, k, *rejected
        return torch.cat([each.double() for each in columns], 1)

    def _draft_scores(self, drafts: Tensor, target: Scores) -> Scores:
        """drafts: [rows, slots]. What each row's drafts were drawn from."""
        if not self._steps:
            return Scores.certain(drafts, like=target)
        # Unless a rule asked for it, the draft's view of the bonus slot is a placeholder.
        scored = Scores.join(self._steps + self._steps[-1:] * (drafts.shape[1] - len(self._steps)))
        if not self.metadata.stages.unscored_drafts:
            return scored
        return scored.where(self.metadata.columns.scored > 0, Scores.certain(drafts, like=target))


def _counted(metadata: SamplingMetadata, target: Scores) -> Tensor:
    """[rows, slots]. A slot is dictated if a mask or a bias decides there, in the target's place.

    When sampling, a bias can do that anywhere, by lifting many tokens to just under the best.
    """
    asked, counted = metadata.columns, torch.ones_like(target.best)
    if metadata.stages.decisions:
        counted *= (asked.counts_decisions == 0) | (target.raw_probs.amax(-1) < DECISIVE)
    if metadata.steered:
        overruled = pick(target.logits, target.best) < target.logits.amax(-1)
        overruled = overruled & (asked.biased + asked.masked > 0) | (asked.biased > asked.greedy)
        counted.masked_fill_(overruled, DICTATED)
    if metadata.masks.constraints:
        counted.masked_fill_(metadata.masks.forced_slots(counted.shape[1]), DICTATED)
    return counted


def _sampler(metadata: SamplingMetadata) -> Sampler:
    stages, asked, size = metadata.stages, metadata.columns, metadata.config.vocab_size
    penalties = biases = None
    if stages.penalties:
        uses = metadata.tables.uses[asked.state_row.long()]
        penalties = Penalties(
            uses >= PROMPT_USE,
            (uses % PROMPT_USE).float(),
            asked.repetition,
            asked.presence,
            asked.frequency,
        )
    if stages.biases:
        biases = metadata.tables.biases[asked.state_row.long()] * asked.biased[..., None]
    bans = Bans(metadata.banned, asked.banned_until) if stages.bans else None
    # One row's top-p must not have every row's vocabulary sorted.
    ranked = (stages.rank_few, min(FEW_CANDIDATES, size)), (stages.rank_all, size)
    cutoffs = tuple(
        Cutoffs(rows, asked.top_k[rows].long(), asked.top_p[rows], asked.min_p[rows], candidates)
        for rows, candidates in ranked
        if rows
    )
    greedy = asked.greedy > 0 if stages.sampling else None
    return Sampler(
        size, asked.temperature, greedy, cutoffs, penalties, bans, biases, metadata.masks
    )


def _rejected(block: Block, verdict: Verdict) -> list[Tensor]:
    """The draft at each row's last slot, then its features. Each is [rows, n]."""
    last = (verdict.tokens >= 0).sum(1)[:, None, None] - 1
    features = block.tokens[..., None], block.pivot_scalars, block.hidden
    return [each.take_along_dim(last, 1)[:, 0] for each in features if each is not None]
