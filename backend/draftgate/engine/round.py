"""One round on the device: the drafts, one target pass, the verdict. It never waits for the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from draftgate.drafters.protocol import Drafter, Proposal
from draftgate.engine.generation import Outcome
from draftgate.engine.inputs import RoundShape
from draftgate.engine.update import Rejection
from draftgate.runners.protocol import Batch, Runner, Want
from draftgate.verify.block import Block, PivotScorer
from draftgate.verify.sampling import Bans, Cutoffs, Penalties, Sampler, Scores, pick
from draftgate.verify.schedule import leniency
from draftgate.verify.verdict import Chance, Origin, Verdict, Verifiers, decide

Inputs = dict[str, Tensor]  # `inputs.round_arrays`, on the device
Proposals = list[tuple[Tensor, Proposal]]  # each with the rows that are its own, [rows, 1] bool


@dataclass(frozen=True)
class Speculator:
    target: Runner
    drafters: dict[str, Drafter]
    vocab_size: int
    min_strict_tokens: int
    pivot_scorer: PivotScorer | None

    def run(self, shape: RoundShape, inputs: Inputs, prefill: Batch | None = None) -> Tensor:
        """Returns [rows, columns] for `outcomes`: a single tensor, so a single host read."""
        sampler = self._sampler(shape, inputs)
        proposals = self._propose(shape, inputs, sampler)
        drafts, k = _gathered(proposals, inputs["last_token"])
        slots = drafts.shape[1] + 1
        chance = Chance(*inputs["uniforms"][:, :slots, 1:].unbind(-1))

        tokens = torch.cat([inputs["last_token"], drafts], 1)
        batch = Batch(
            tokens,
            inputs["target_starts"],
            (k[:, 0] + 1) * inputs["live"],
            inputs["target_pages"],
            shape.target_extent,
            prefill,
        )
        logits, hidden = self.target.forward(batch, Want.ALL)
        scores = sampler.score(logits, drafts)

        rejected: list[Tensor] = []
        if not proposals:
            token = scores.draw(chance.token)
            verdict = Verdict(token, torch.full_like(token, Origin.BONUS), scores.broken)
        else:
            # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
            hidden = None if hidden is None else hidden.roll(-1, dims=1)
            drafts = pad(drafts, (0, 1))
            draft_scores = _draft_scores(proposals, drafts, scores)
            block = Block(drafts, k, scores, draft_scores, hidden, self.pivot_scorer)
            verdict = decide(block, self._verifiers(shape, inputs, block), chance)
            if shape.rejections:
                rejected = _rejected(block, verdict)

        log_probs = torch.zeros_like(verdict.tokens)
        if shape.log_probs:
            log_probs = pick(scores.raw_log_probs, verdict.tokens.clamp(min=0))
        by_slot = verdict.tokens, verdict.origins, log_probs
        columns = [pad(each, (0, shape.k + 1 - slots), value=-1) for each in by_slot]
        return torch.cat([each.double() for each in (*columns, verdict.failed, k, *rejected)], 1)

    def _propose(self, shape: RoundShape, inputs: Inputs, sampler: Sampler) -> Proposals:
        proposals = []
        for index, (name, own_shape) in enumerate(shape.drafters):
            prefix = f"{name}."
            own = {
                key.removeprefix(prefix): each
                for key, each in inputs.items()
                if key.startswith(prefix)
            }
            proposal = self.drafters[name].propose(
                own_shape, own, sampler, inputs["uniforms"][..., 0]
            )
            proposals.append((inputs["drafter"] == index + 1, proposal))
        return proposals

    def _verifiers(self, shape: RoundShape, inputs: Inputs, block: Block) -> Verifiers:
        position = inputs["since_armed"] + block.slots + 1
        eta = leniency(
            position, inputs["strict_tokens"], inputs["exponent"], self.min_strict_tokens
        )
        return Verifiers(
            shape.rules, inputs["rule"], inputs["rule_numbers"], eta * inputs["lenient"]
        )

    def _sampler(self, shape: RoundShape, inputs: Inputs) -> Sampler:
        cutoffs = bans = None
        if shape.candidates:
            cutoffs = Cutoffs(inputs["top_k"], inputs["top_p"], shape.candidates)
        if "banned" in inputs:
            bans = Bans(inputs["banned"], inputs["banned_until"])
        penalties = self._penalties(inputs) if "history" in inputs else None
        return Sampler(
            self.vocab_size, inputs["temperature"], inputs.get("greedy"), cutoffs, penalties, bans
        )

    def _penalties(self, inputs: Inputs) -> Penalties:
        history = inputs["history"]
        position = torch.arange(history.shape[1], device=history.device)
        real, prompt = position < inputs["length"], position < inputs["prompt_length"]

        def count(among: Tensor) -> Tensor:
            totals = torch.zeros(len(history), self.vocab_size, device=history.device)
            return totals.scatter_add_(1, history, among.float())[:, None]

        return Penalties(
            count(real & prompt) > 0,
            count(real & ~prompt),
            inputs["repetition"],
            inputs["presence"],
            inputs["frequency"],
        )


def _gathered(proposals: Proposals, like: Tensor) -> tuple[Tensor, Tensor]:
    """like: [rows, 1]. Returns each row's drafts, [rows, n], and how many are real, [rows, 1]."""
    width = max((each.tokens.shape[1] for _, each in proposals), default=0)
    drafts, k = like.new_zeros(len(like), width), torch.zeros_like(like)
    for own, (tokens, counts, _) in proposals:
        drafts = torch.where(own, pad(tokens, (0, width - tokens.shape[1])), drafts)
        k = torch.where(own, counts, k)
    return drafts, k


def _draft_scores(proposals: Proposals, drafts: Tensor, target: Scores) -> Scores:
    """drafts: [rows, slots]. What each row's drafts were drawn from."""
    first = proposals[0][1].scores
    if first and len(proposals) == 1:
        return first
    scores = Scores.certain(drafts, like=target)
    for own, proposal in proposals:
        scores = proposal.scores.where(own, scores) if proposal.scores else scores
    return scores


def _rejected(block: Block, verdict: Verdict) -> list[Tensor]:
    """The draft at each row's last slot, then its features. Each is [rows, n]."""
    last = (verdict.tokens >= 0).sum(1)[:, None, None] - 1
    features = block.tokens[..., None], block.pivot_scalars, block.hidden
    return [each.take_along_dim(last, 1)[:, 0] for each in features if each is not None]


def outcomes(shape: RoundShape, packed: NDArray[Any]) -> list[Outcome]:
    """packed: [rows, columns], as `Speculator.run` returned it."""
    slots = shape.k + 1
    columns = np.split(packed, [slots, 2 * slots, 3 * slots, 3 * slots + 2], axis=1)
    rows = []
    for tokens, origins, log_probs, (failed, k), rest in zip(
        *(each.tolist() for each in columns), strict=True
    ):
        kept = [int(token) for token in tokens if token >= 0]
        kept_origins = [int(origin) for origin in origins[: len(kept)]]
        rejection = Rejection(int(rest[0]), rest[1:3], rest[3:]) if rest else None
        rows.append(
            Outcome(kept, kept_origins, log_probs[: len(kept)], int(k), bool(failed), rejection)
        )
    return rows
