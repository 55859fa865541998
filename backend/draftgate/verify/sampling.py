"""From a model's logits to the distribution that a request samples from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

# Stands in for -inf, which would turn `0 * log 0` in an entropy or a divergence into NaN.
IMPOSSIBLE = -1e30
_COLDEST = 1e-6
_DRAW_GROUP = 256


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
    top_k: Tensor  # [rows, 1]; 0 is off
    top_p: Tensor  # [rows, 1]; 1 is off
    candidates: int  # every row that cuts keeps at most this many, so only these are ranked

    def apply(self, scaled: Tensor) -> Tensor:
        """scaled: [rows, n, vocab], logits over the temperature. Ties with the last kept stay."""
        top_k, top_p = self.top_k[..., None], self.top_p[..., None]
        ranked = scaled.topk(self.candidates).values
        kth = ranked.gather(
            -1, (top_k - 1).clamp(0, self.candidates - 1).expand(*ranked.shape[:2], 1)
        )
        in_top_k = (top_k == 0) | (torch.arange(self.candidates, device=scaled.device) < top_k)
        probs = ranked.masked_fill(~in_top_k, -torch.inf).softmax(-1)
        in_nucleus = probs.cumsum(-1) - probs < top_p
        edge = ranked.masked_fill(~in_nucleus, torch.inf).amin(-1, keepdim=True)
        dropped = ((top_k > 0) & (scaled < kth)) | ((top_p < 1) & (scaled < edge))
        return scaled.masked_fill(dropped, -torch.inf)


@dataclass(frozen=True)
class Scores:
    """One model's view of some slots. The costlier views are computed when a rule asks."""

    logits: Tensor  # [rows, slots, vocab], raw and finite
    adjusted: Tensor  # [rows, slots, vocab], after penalties and bans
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
        """own: [rows, 1] bool. The other rows come from `other`, which may have more slots."""
        slots = torch.arange(other.best.shape[1], device=own.device).clamp(
            max=self.best.shape[1] - 1
        )

        def mixed(ours: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(own if ours.dim() == 2 else own[..., None], ours[:, slots], theirs)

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
        """The raw logits at the request's temperature, or at 1 when it is greedy."""
        temperature = self.temperature.masked_fill(self.temperature == 0, 1)
        return _over_temperature(self.logits, temperature).softmax(-1)

    def prob_of(self, tokens: Tensor) -> Tensor:
        """tokens: [rows, slots]. Their chance of being drawn."""
        return (tokens == self.best).float() if self.probs is None else pick(self.probs, tokens)

    def draw(self, uniforms: Tensor) -> Tensor:
        """uniforms: [rows, slots]."""
        return self.best if self.probs is None else draw(self.probs, uniforms)


@dataclass(frozen=True)
class Sampler:
    """A batch's sampling settings. A stage that no row uses is None, and costs nothing."""

    vocab_size: int
    temperature: Tensor  # [rows, 1]
    greedy: Tensor | None = None  # [rows, 1] bool; None if every row is greedy
    cutoffs: Cutoffs | None = None
    penalties: Penalties | None = None
    bans: Bans | None = None

    def score(self, logits: Tensor, drafts: Tensor) -> Scores:
        """logits: [rows, n, head rows], for the last n slots that follow drafts: [rows, drafted]."""
        logits = logits[..., : self.vocab_size].float()
        broken = ~logits.amax(-1).isfinite()
        adjusted = logits = logits.nan_to_num(nan=0, posinf=0, neginf=IMPOSSIBLE)
        end = drafts.shape[1] + 1
        slots = torch.arange(end - logits.shape[1], end, device=logits.device)
        if self.penalties:
            adjusted = self.penalties.apply(adjusted, slots, drafts)
        if self.bans:
            adjusted = self.bans.apply(adjusted, slots)
        best = adjusted.argmax(-1)
        probs = None
        if self.greedy is not None:
            scaled = _over_temperature(adjusted, self.temperature)
            if self.cutoffs:
                scaled = self.cutoffs.apply(scaled)
            certain = torch.zeros_like(scaled).scatter_(-1, best[..., None], 1.0)
            probs = torch.where(self.greedy[..., None], certain, scaled.softmax(-1))
        return Scores(logits, adjusted, best, probs, broken, self.temperature)


def _over_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    """logits: [rows, n, vocab]; temperature: [rows, 1]. Shifted first, so nothing overflows."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature.clamp(min=_COLDEST)[..., None]


def pick(values: Tensor, index: Tensor) -> Tensor:
    """values: [..., n]; index: [...]. One value from each last dimension."""
    return values.gather(-1, index[..., None]).squeeze(-1)


def entropy(probs: Tensor) -> Tensor:
    """probs: [..., vocab]."""
    return -torch.xlogy(probs, probs).sum(-1)


def total_variation(first: Tensor, second: Tensor) -> Tensor:
    """first, second: [..., vocab]."""
    return (first - second).abs().sum(-1) / 2


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the distribution function. weights: [..., vocab], unnormalised; uniforms: [...].

    It finds a group of ids and then the id within it: two short running sums in float64 are
    quicker than one long one in float32, and do not round the tail away.
    """
    groups = pad(weights, (0, -weights.shape[-1] % _DRAW_GROUP)).unflatten(-1, (-1, _DRAW_GROUP))
    group, uniforms = _locate(groups.sum(-1), uniforms)
    members = groups.take_along_dim(group[..., None, None], -2).squeeze(-2)
    return group * _DRAW_GROUP + _locate(members, uniforms)[0]


def _locate(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """weights: [..., n]; uniforms: [...]. The interval that each falls in, and how far into it."""
    weights = weights.double()
    ends = weights.cumsum(-1)
    point = uniforms.clamp(0, 1 - 1e-12) * ends[..., -1]
    # Asking for a positive weight too means that rounding can never choose an excluded token.
    index = ((ends > point[..., None]) & (weights > 0)).int().argmax(-1)
    return index, 1 - (pick(ends, index) - point) / pick(weights, index)
