"""The rejection sampler's interface, and the plain torch version that the fused kernels must match."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from draftgate.verify.block import Block
from draftgate.verify.metadata import FEW_CANDIDATES, PROMPT_USE, SamplingMetadata
from draftgate.verify.sampling import (
    Bans,
    Cutoffs,
    LogitsProcessor,
    Penalties,
    Scores,
    pick,
    soft_probs,
)
from draftgate.verify.schedule import DECISIVE, DICTATED, leniency, positions
from draftgate.verify.verdict import BatchRules, Origin, Uniforms, Verdict, decide

# The columns that `RejectionSampler.verdict` gives for each slot.
BY_SLOT = ("tokens", "origins", "log_probs", "window_steps", "charges")


class RejectionSampler(ABC):
    """Draws one round's drafts, and then verifies them. It reads nothing back to the host.

    The masks in `metadata.masks` must have been computed for a slot before that slot is scored.
    """

    capturable: ClassVar[bool] = False  # a CUDA graph can hold it
    # The rules that it leaves to plain torch. A round with one of them cannot be a CUDA graph.
    plain_rules: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, metadata: SamplingMetadata) -> None:
        self.metadata = metadata

    @abstractmethod
    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        """Stores the draft's distribution for one slot, in the rows where live: [rows] is not 0.

        logits: [rows, 1, head rows]; drafts: [rows, slots], filled before this slot.
        """

    @abstractmethod
    def draw_draft(self, drafts: Tensor, slot: int, live: Tensor) -> None:
        """Draws that slot of drafts: [rows, slots] from the stored distribution, in the same rows."""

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
        self._logits_processor = _logits_processor(metadata)
        self._steps: list[Scores] = []

    def score_draft(self, logits: Tensor, drafts: Tensor, slot: int, live: Tensor) -> None:
        scores = self._logits_processor.score(logits, drafts[:, :slot])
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
        uniforms = Uniforms(*metadata.uniforms[:, :slots, 1:].unbind(-1))
        scores = self._logits_processor.score(logits, drafts[:, :-1])
        # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
        hidden = None if hidden is None else hidden.roll(-1, dims=1)
        window_steps = _window_steps(metadata, scores)
        rejected: list[Tensor] = []
        if slots == 1:
            token = scores.draw(uniforms.token)
            verdict = Verdict(token, torch.full_like(token, Origin.BONUS), token * 0, scores.broken)
        else:
            config, params = metadata.config, metadata.columns
            position = positions(params.strict_position, window_steps)
            eta = leniency(position, params.strict_tokens, params.exponent, params.floor)
            block = Block(
                *(drafts, k, scores, self._draft_scores(drafts, scores)),
                leniency=eta.masked_fill(window_steps == DICTATED, 0),
                openers=config.openers,
                spent=params.spent,
                hidden=hidden,
                pivot_scorer=config.pivot_scorer,
            )
            verdict = decide(
                block,
                BatchRules(metadata.stages.rules, params.rule, metadata.rule_params),
                uniforms,
            )
            if metadata.describe_rejections:
                rejected = _rejected(block, verdict)

        log_probs = torch.zeros_like(verdict.tokens)
        if metadata.stages.log_probs:
            log_probs = pick(scores.raw_log_probs, verdict.tokens.clamp(min=0))
            log_probs = log_probs.where(metadata.columns.wants_log_probs > 0, 0)
        by_slot = verdict.tokens, verdict.origins, log_probs, window_steps, verdict.charges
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
        return scored.where(
            self.metadata.columns.has_draft_probs > 0, Scores.certain(drafts, like=target)
        )


def _window_steps(metadata: SamplingMetadata, target: Scores) -> Tensor:
    """Returns [rows, slots]: what each token uses of the strict window, which is 1, 0 or DICTATED.

    A slot is dictated if a mask or a bias decides there, in the target's place. When
    sampling, a bias can do that anywhere, by lifting many tokens to just under the best.
    """
    params, window_steps = metadata.columns, torch.ones_like(target.best)
    if metadata.stages.decisions:
        window_steps *= (params.counts_decisions == 0) | (target.raw_probs.amax(-1) < DECISIVE)
    if metadata.steered:
        overruled = pick(target.logits, target.best) < target.logits.amax(-1)
        steered = params.biased + params.masked > 0
        biased_and_sampling = params.biased > params.greedy
        window_steps.masked_fill_((overruled & steered) | biased_and_sampling, DICTATED)
    if metadata.masks.constraints:
        window_steps.masked_fill_(metadata.masks.forced_slots(window_steps.shape[1]), DICTATED)
    return window_steps


def _logits_processor(metadata: SamplingMetadata) -> LogitsProcessor:
    stages, params, size = metadata.stages, metadata.columns, metadata.config.vocab_size
    penalties = biases = None
    if stages.penalties:
        uses = metadata.tables.uses[params.state_row.long()]
        penalties = Penalties(
            uses >= PROMPT_USE,
            (uses % PROMPT_USE).float(),
            params.repetition,
            params.presence,
            params.frequency,
        )
    if stages.biases:
        biases = metadata.tables.biases[params.state_row.long()] * params.biased[..., None]
    bans = Bans(metadata.banned, params.min_tokens_left) if stages.bans else None
    # One row's top-p must not have every row's vocabulary sorted.
    ranked = (stages.rank_few, min(FEW_CANDIDATES, size)), (stages.rank_all, size)
    cutoffs = tuple(
        Cutoffs(rows, params.top_k[rows].long(), params.top_p[rows], params.min_p[rows], candidates)
        for rows, candidates in ranked
        if rows
    )
    greedy = params.greedy > 0 if stages.sampling else None
    return LogitsProcessor(
        size, params.temperature, greedy, cutoffs, penalties, bans, biases, metadata.masks
    )


def _rejected(block: Block, verdict: Verdict) -> list[Tensor]:
    """The draft at each row's last slot, then its features. Each is [rows, n]."""
    last = (verdict.tokens >= 0).sum(1)[:, None, None] - 1
    features = block.tokens[..., None], block.pivot_scalars, block.hidden
    return [each.take_along_dim(last, 1)[:, 0] for each in features if each is not None]
