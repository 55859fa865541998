"""From a model's logits to the distribution that a request samples from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from draftgate.verify.masks import Masks
from draftgate.verify.race import draw

# Stands in for -inf, which would turn `0 * log 0` in an entropy or a divergence into NaN.
IMPOSSIBLE = -1e30
COLDEST = 1e-6


@dataclass(frozen=True)
class Penalties:
    in_prompt: Tensor  # [rows, 1, vocab] bool
    counts: Tensor  # [rows, 1, vocab], uses in the output before this round
    repetition: Tensor  # [rows, 1]
    presence: Tensor  # [rows, 1]
    frequency: Tensor  # [rows, 1]

    def apply(self, logits: Tensor, slots: Tensor, drafts: Tensor) -> Tensor:
        """logits: [rows, n, vocab]; slots: [n], their indices; drafts: [rows, drafted so far]."""
        rows, n, _ = logits.shape
        earlier = torch.arange(drafts.shape[1], device=slots.device) < slots[:, None]
        counts = self.counts.expand_as(logits).scatter_add(
            -1, drafts[:, None].expand(-1, n, -1), earlier.float().expand(rows, -1, -1)
        )
        used = counts > 0
        repetition = self.repetition[..., None]
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(used | self.in_prompt, damped, logits)
        return logits - self.presence[..., None] * used - self.frequency[..., None] * counts


@dataclass(frozen=True)
class Bans:
    tokens: Tensor  # [rows, banned], padded by repeating one
    until: Tensor  # [rows, 1], the first slot at which they are allowed

    def apply(self, logits: Tensor, slots: Tensor) -> Tensor:
        """logits: [rows, n, vocab]; slots: [n], their indices."""
        tokens = self.tokens[:, None].expand(-1, len(slots), -1)
        active = (slots < self.until)[..., None]
        return logits.scatter(-1, tokens, logits.gather(-1, tokens).masked_fill(active, -torch.inf))


@dataclass(frozen=True)
class Cutoffs:
    rows: list[int]
    top_k: Tensor  # [those rows, 1]; 0 is off
    top_p: Tensor  # [those rows, 1]; 1 is off
    min_p: Tensor  # [those rows, 1]; 0 is off
    candidates: int  # none has a larger top-k, so only so many are ranked

    def apply(self, scaled: Tensor) -> None:
        """scaled: [rows, n, vocab], logits over the temperature. Ties with the last kept stay."""
        own, top_k, top_p = scaled[self.rows], self.top_k[..., None], self.top_p[..., None]
        ranked = own.topk(self.candidates).values
        kth = ranked.take_along_dim((top_k - 1).clamp(0, self.candidates - 1), -1)
        own = own.masked_fill((top_k > 0) & (own < kth), -torch.inf)
        probs = (ranked - own.logsumexp(-1, keepdim=True)).exp()
        in_nucleus = probs.cumsum(-1) - probs < top_p
        edge = ranked.masked_fill(~in_nucleus, torch.inf).amin(-1, keepdim=True)
        unlikely = own < self.min_p[..., None].log()  # the best token's is 0
        scaled[self.rows] = own.masked_fill(((top_p < 1) & (own < edge)) | unlikely, -torch.inf)


@dataclass(frozen=True)
class Scores:
    """One model's view of some slots. The costlier views are computed when a rule asks."""

    logits: Tensor  # [rows, slots, vocab], raw and finite
    adjusted: Tensor  # [rows, slots, vocab], after biases, penalties, bans and masks
    best: Tensor  # [rows, slots], the argmax of `adjusted`
    probs: Tensor | None  # [rows, slots, vocab], what is drawn from; None if every row is greedy
    broken: Tensor  # [rows, slots] bool: the model gave no distribution here
    temperature: Tensor  # [rows, 1]

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Side by side along the slots."""
        logits = torch.cat([part.logits for part in parts], 1)
        untouched = parts[0].adjusted is parts[0].logits
        probs = [part.probs for part in parts if part.probs is not None]
        return cls(
            logits,
            logits if untouched else torch.cat([part.adjusted for part in parts], 1),
            torch.cat([part.best for part in parts], 1),
            torch.cat(probs, 1) if probs else None,
            torch.cat([part.broken for part in parts], 1),
            parts[0].temperature,
        )

    @classmethod
    def certain(cls, tokens: Tensor, like: Self) -> Self:
        """tokens: [rows, slots]. The view of a drafter that has no distribution: all on its token.

        Only lossy rules read a draft's logits, and they have no say here. So those are `like`'s.
        """
        probs = like.probs
        if probs is not None:
            probs = torch.zeros_like(probs).scatter_(-1, tokens[..., None], 1.0)
        return replace(like, best=tokens, probs=probs, broken=torch.zeros_like(like.broken))

    def where(self, own: Tensor, other: Self) -> Self:
        """own: [rows, 1] bool. The other rows come from `other`."""

        def mixed(ours: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(own if ours.dim() == 2 else own[..., None], ours, theirs)

        probs = other.probs
        if self.probs is not None and probs is not None:
            probs = mixed(self.probs, probs)
        logits, best = mixed(self.logits, other.logits), mixed(self.best, other.best)
        # Nothing reads a draft's adjusted logits once it has been drawn.
        return type(self)(
            logits, logits, best, probs, mixed(self.broken, other.broken), self.temperature
        )

    @cached_property
    def raw_log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @cached_property
    def raw_probs(self) -> Tensor:
        return self.raw_log_probs.exp()

    @cached_property
    def soft_probs(self) -> Tensor:
        return soft_probs(self.logits, self.temperature)

    def prob_of(self, tokens: Tensor) -> Tensor:
        """tokens: [rows, slots]. Their chance of being drawn."""
        return (tokens == self.best).float() if self.probs is None else pick(self.probs, tokens)

    def draw(self, uniforms: Tensor) -> Tensor:
        """uniforms: [rows, slots]."""
        return self.best if self.probs is None else draw(self.probs, uniforms)


@dataclass(frozen=True)
class LogitsProcessor:
    """A batch's sampling settings. A stage that no row uses is None, and costs nothing."""

    vocab_size: int
    temperature: Tensor  # [rows, 1]
    greedy: Tensor | None = None  # [rows, 1] bool; None if every row is greedy
    cutoffs: tuple[Cutoffs, ...] = ()
    penalties: Penalties | None = None
    bans: Bans | None = None
    biases: Tensor | None = None  # [rows, 1, vocab]
    masks: Masks | None = None

    def score(self, logits: Tensor, drafts: Tensor) -> Scores:
        """logits: [rows, n, head rows], for the last n slots that follow drafts: [rows, drafted]."""
        logits = logits[..., : self.vocab_size].float()
        broken = ~logits.amax(-1).isfinite()
        adjusted = logits = logits.nan_to_num(nan=0, posinf=0, neginf=IMPOSSIBLE)
        end = drafts.shape[1] + 1
        slots = torch.arange(end - logits.shape[1], end, device=logits.device)
        if self.biases is not None:
            adjusted = adjusted + self.biases
        if self.penalties:
            adjusted = self.penalties.apply(adjusted, slots, drafts)
        if self.bans:
            adjusted = self.bans.apply(adjusted, slots)
        if self.masks:
            adjusted = self.masks.apply(adjusted, end - len(slots))
        best = adjusted.argmax(-1)
        probs = None
        if self.greedy is not None:
            scaled = _over_temperature(adjusted, self.temperature)
            for cutoffs in self.cutoffs:
                cutoffs.apply(scaled)
            certain = torch.zeros_like(scaled).scatter_(-1, best[..., None], 1.0)
            probs = torch.where(self.greedy[..., None], certain, scaled.softmax(-1))
        return Scores(logits, adjusted, best, probs, broken, self.temperature)


def soft_probs(logits: Tensor, temperature: Tensor) -> Tensor:
    """logits: [rows, n, vocab]; temperature: [rows, 1], taken as 1 where it is 0."""
    return _over_temperature(logits, temperature.masked_fill(temperature == 0, 1)).softmax(-1)


def _over_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    """logits: [rows, n, vocab]; temperature: [rows, 1]. Shifted first, so nothing overflows."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=COLDEST)[..., None]


def pick(values: Tensor, index: Tensor) -> Tensor:
    """values: [..., n]; index: [...]. One value from each last dimension."""
    return values.gather(-1, index[..., None]).squeeze(-1)


def entropy(probs: Tensor) -> Tensor:
    """probs: [..., vocab]."""
    return -torch.xlogy(probs, probs).sum(-1)


def total_variation(first: Tensor, second: Tensor) -> Tensor:
    """first, second: [..., vocab]."""
    return (first - second).abs().sum(-1) / 2
