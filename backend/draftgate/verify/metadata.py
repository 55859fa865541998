"""What the requests of one round ask of sampling and verification, as data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from draftgate.base.arrays import on_device
from draftgate.verify.block import PivotScorer
from draftgate.verify.masks import Masks
from draftgate.verify.rule import Rule
from draftgate.verify.rules import RULES

T = TypeVar("T")

RULE_IDS = {rule: number for number, rule in enumerate(RULES.values())}
# What a use in the prompt adds to `TokenTables.uses`. A use in the output adds 1.
PROMPT_USE = 1 << 32
FEW_CANDIDATES = 128  # the largest top-k for which the plain sampler does not rank every token


class SamplingParams(NamedTuple, Generic[T]):
    """One request's sampling settings and guard state, or a column of each for a batch. A flag is 0 or 1."""

    # These three change with every token.
    strict_position: T  # SecureSD's j, for the latest token
    spent: T  # by its ledger
    min_tokens_left: T  # the first slot at which its end tokens are allowed
    # These three depend on who drafts for it.
    rule: T  # from RULE_IDS
    has_draft_probs: T  # its drafts come with a distribution
    # It wants the target's raw view: log-probabilities, or a rejection's features.
    wants_log_probs: T

    temperature: T
    greedy: T
    top_k: T  # 0 is off
    top_p: T  # 1 is off
    min_p: T  # 0 is off
    biased: T
    masked: T
    penalised: T
    repetition: T
    presence: T
    frequency: T
    strict_tokens: T
    floor: T
    exponent: T
    counts_decisions: T  # only decisions use up its strict window
    state_row: T  # where it lies in the `TokenTables`


@dataclass(frozen=True)
class Stages:
    """The optional work that some row needs. A stage changes nothing in the rows that do not."""

    rules: dict[type[Rule], int]  # each with its number
    rule_of_row: list[int]  # empty for a graph, whose rows may use any of them
    sampling: bool  # some row is not greedy
    penalties: bool
    bans: bool
    biases: bool
    decisions: bool
    log_probs: bool
    unscored_drafts: bool
    # The rows to which top-k, top-p or min-p applies, by how many tokens must be ranked for them.
    rank_few: list[int]
    rank_all: list[int]

    @classmethod
    def of(cls, rows: Sequence[SamplingParams[float]]) -> Self:
        columns = SamplingParams(*zip(*rows, strict=True))
        ranked: tuple[list[int], list[int]] = [], []
        for index, row in enumerate(rows):
            if not row.greedy and (row.top_k or row.top_p < 1 or row.min_p):
                ranked[row.top_k > FEW_CANDIDATES or (not row.top_k and row.top_p < 1)].append(
                    index
                )
        return cls(
            rules={rule: number for rule, number in RULE_IDS.items() if number in columns.rule},
            rule_of_row=[int(each) for each in columns.rule],
            sampling=not all(columns.greedy),
            penalties=any(columns.penalised),
            bans=any(columns.min_tokens_left),
            biases=any(columns.biased),
            decisions=any(columns.counts_decisions),
            log_probs=any(columns.wants_log_probs),
            unscored_drafts=not all(columns.has_draft_probs),
            rank_few=ranked[0],
            rank_all=ranked[1],
        )

    @classmethod
    def every(cls, rows: int, rules: Iterable[type[Rule]]) -> Self:
        """For a CUDA graph, which must serve whatever its rows may ask for under these rules."""
        return cls(
            rules={rule: RULE_IDS[rule] for rule in rules},
            rule_of_row=[],
            sampling=True,
            penalties=True,
            bans=True,
            biases=True,
            decisions=True,
            log_probs=True,
            unscored_drafts=True,
            rank_few=[],
            rank_all=list(range(rows)),
        )


class TokenTables:
    """Each running request's use counts and biases, by token id. Only a penalised or biased request
    writes its row. What is left there has no effect on any other request."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self.uses = torch.zeros(rows, vocab_size, dtype=torch.int64, device=device)
        self.biases = torch.zeros(rows, vocab_size, dtype=torch.float32, device=device)

    def write_uses(self, row: int, tokens: list[int], prompt_length: int) -> None:
        weights = np.where(np.arange(len(tokens)) < prompt_length, PROMPT_USE, 1)
        sent = on_device({"ids": np.array(tokens), "weights": weights}, self.uses.device)
        self.uses[row].zero_().scatter_add_(0, sent["ids"], sent["weights"])

    def write_biases(self, row: int, biases: Mapping[int, float]) -> None:
        arrays = {"ids": np.array([*biases]), "values": np.array([*biases.values()], np.float32)}
        sent = on_device(arrays, self.biases.device)
        self.biases[row].zero_().scatter_(0, sent["ids"], sent["values"])


class Scratch:
    """Buffers the size of a round's logits. Rounds in graphs and outside them share these, where
    each kind would otherwise hold its own in a separate memory pool."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """like: any shape. The result is uninitialised, and valid until this name is next taken."""
        key, size = (name, like.dtype), math.prod(shape)
        if key not in self.buffers or len(self.buffers[key]) < size:
            self.buffers.pop(key, None)
            self.buffers[key] = like.new_empty(size)
        return self.buffers[key][:size].view(shape)


@dataclass(frozen=True)
class SamplerConfig:
    """What is the same in all of an engine's rounds."""

    vocab_size: int
    pivot_scorer: PivotScorer | None
    openers: Tensor  # [vocab] bool, on the device: tokens that open a tool call, and so are never relaxed
    scratch: Scratch = field(default_factory=Scratch)


@dataclass
class SamplingMetadata:
    config: SamplerConfig
    stages: Stages
    params: Tensor  # [rows, the fields of SamplingParams], float32
    rule_params: Tensor  # [rows, MAX_PARAMETERS], float32: each row's `Rule.rule_params`
    # [rows, slots, 4]: for a draft's own draw, and then those of `verdict.Uniforms`.
    uniforms: Tensor
    banned: Tensor  # [rows, n], the end tokens, padded by repeating one
    tables: TokenTables
    masks: Masks
    describe_rejections: bool = False  # the verdict also describes each row's rejected draft

    @property
    def rows(self) -> int:
        return self.uniforms.shape[0]

    @property
    def slots(self) -> int:
        return self.uniforms.shape[1]

    @cached_property
    def columns(self) -> SamplingParams[Tensor]:
        """Each [rows, 1]."""
        return SamplingParams(*self.params[..., None].unbind(1))

    def select(self, rows: list[int]) -> Self:
        """The same round for some of its rows."""
        stages = self.stages
        rule_of_row = [stages.rule_of_row[row] for row in rows]
        stages = replace(
            stages,
            rules={rule: number for rule, number in stages.rules.items() if number in rule_of_row},
            rule_of_row=rule_of_row,
            rank_few=[at for at, row in enumerate(rows) if row in stages.rank_few],
            rank_all=[at for at, row in enumerate(rows) if row in stages.rank_all],
        )
        return replace(
            self,
            stages=stages,
            params=self.params[rows],
            rule_params=self.rule_params[rows],
            uniforms=self.uniforms[rows],
            banned=self.banned[rows],
            masks=self.masks.select(rows),
        )

    @property
    def steered(self) -> bool:
        """Some row may be biased or masked."""
        return self.stages.biases or bool(self.masks.constraints)
