"""One round on the device: k draft steps, one target pass, the verdict. It never waits for the host."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from draftgate.engine.generation import Outcome
from draftgate.engine.inputs import RoundShape
from draftgate.engine.update import Rejection
from draftgate.runners.protocol import Batch, Runner, Want
from draftgate.verify.block import Block, PivotScorer
from draftgate.verify.sampling import Bans, Cutoffs, Penalties, Sampler, Scores, pick
from draftgate.verify.schedule import leniency
from draftgate.verify.verdict import Chance, Origin, Verdict, Verifiers, decide

Inputs = dict[str, Tensor]  # `inputs.round_arrays`, on the device


@dataclass(frozen=True)
class Speculator:
    target: Runner
    draft: Runner
    vocab_size: int
    min_strict_tokens: int
    pivot_scorer: PivotScorer | None

    def run(self, shape: RoundShape, inputs: Inputs, prefill: Batch | None = None) -> Tensor:
        """Returns [rows, columns] for `outcomes`: a single tensor, so a single host read."""
        sampler = self._sampler(shape, inputs)
        draft_uniforms, *rest = inputs["uniforms"].unbind(-1)
        chance = Chance(*rest)
        drafts, draft_scores = self._propose(shape, inputs, sampler, draft_uniforms)

        tokens = torch.cat([inputs["last_token"], drafts], 1)
        batch = Batch(
            tokens,
            inputs["target_starts"],
            inputs["target_counts"],
            inputs["target_pages"],
            shape.target_extent,
            prefill,
        )
        logits, hidden = self.target.forward(batch, Want.ALL)
        scores = sampler.score(logits, drafts)

        rejected: list[Tensor] = []
        if draft_scores is None:
            token = scores.draw(chance.token)
            verdict = Verdict(token, torch.full_like(token, Origin.BONUS), scores.broken)
        else:
            # Row i of the logits predicts draft i, and row i + 1 of the hidden state has read it.
            hidden = None if hidden is None else hidden.roll(-1, dims=1)
            block = Block(
                pad(drafts, (0, 1)), inputs["k"], scores, draft_scores, hidden, self.pivot_scorer
            )
            verdict = decide(block, self._verifiers(shape, inputs, block), chance)
            if shape.rejections:
                rejected = _rejected(block, verdict)

        log_probs = torch.zeros_like(verdict.tokens)
        if shape.log_probs:
            log_probs = pick(scores.raw_log_probs, verdict.tokens.clamp(min=0))
        columns = verdict.tokens, verdict.origins, log_probs, verdict.failed, *rejected
        return torch.cat([each.double() for each in columns], 1)

    def _propose(
        self, shape: RoundShape, inputs: Inputs, sampler: Sampler, uniforms: Tensor
    ) -> tuple[Tensor, Scores | None]:
        """uniforms: [rows, slots]. Returns the drafts, [rows, k], and their scores at every slot."""
        tokens, starts, counts = (
            inputs[f"draft_{name}"] for name in ("tokens", "starts", "counts")
        )
        drafts = tokens[:, :0]
        steps = []
        for step in range(shape.draft_steps):
            batch = Batch(tokens, starts, counts, inputs["draft_pages"], shape.draft_extent)
            steps.append(sampler.score(self.draft.forward(batch, Want.LAST).logits, drafts))
            if step == shape.k:
                break
            tokens = steps[-1].draw(uniforms[:, step, None])
            drafts = torch.cat([drafts, tokens], 1)
            starts, counts = starts + counts, (inputs["draft_steps"] > step + 1).long()
        if not steps:
            return drafts, None
        # Unless a rule asked for it, the draft's view of the bonus slot is a placeholder.
        return drafts, Scores.join(steps + steps[-1:] * (shape.k + 1 - len(steps)))

    def _verifiers(self, shape: RoundShape, inputs: Inputs, block: Block) -> Verifiers:
        position = inputs["since_armed"] + block.slots + 1
        eta = leniency(
            position, inputs["strict_tokens"], inputs["exponent"], self.min_strict_tokens
        )
        return Verifiers(shape.rules, inputs["rule"], inputs["rule_numbers"], eta)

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


def _rejected(block: Block, verdict: Verdict) -> list[Tensor]:
    """The draft at each row's last slot, then its features. Each is [rows, n]."""
    last = (verdict.tokens >= 0).sum(1)[:, None, None] - 1
    features = block.tokens[..., None], block.pivot_scalars, block.hidden
    return [each.take_along_dim(last, 1)[:, 0] for each in features if each is not None]


def outcomes(shape: RoundShape, packed: NDArray[Any]) -> list[Outcome]:
    """packed: [rows, columns], as `Speculator.run` returned it."""
    slots = shape.k + 1
    columns = np.split(packed, [slots, 2 * slots, 3 * slots, 3 * slots + 1], axis=1)
    rows = []
    for tokens, origins, log_probs, failed, rest in zip(
        *(each.tolist() for each in columns), strict=True
    ):
        kept = [int(token) for token in tokens if token >= 0]
        kept_origins = [int(origin) for origin in origins[: len(kept)]]
        rejection = Rejection(int(rest[0]), rest[1:3], rest[3:]) if rest else None
        rows.append(Outcome(kept, kept_origins, log_probs[: len(kept)], bool(failed[0]), rejection))
    return rows
