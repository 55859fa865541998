"""What the requests of one round ask of sampling and verification, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftgate.base.arrays import on_device, table
from draftgate.text.constraint import Constraint
from draftgate.verify.block import PivotScorer
from draftgate.verify.masks import Masks
from draftgate.verify.rules import MAX_PARAMETERS, RULES

T = TypeVar("T")

RULE_NUMBERS = {rule: number for number, rule in enumerate(RULES.values())}
PROMPT_USE = 1 << 32  # what a use in the prompt adds to `Brief.uses`. One in the output adds 1


class Settings(NamedTuple, Generic[T]):
    """One request's numbers, or a column of each for a batch. A flag is 0 or 1."""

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
    banned_until: T  # the first slot at which its banned tokens are allowed
    guessed: T  # its drafts come with no distribution
    scored: T  # its drafts come with one
    rule: T  # from RULE_NUMBERS
    since_armed: T
    strict_tokens: T
    floor: T
    exponent: T
    counts_decisions: T  # only decisions use up its strict window
    spent: T  # by its ledger
    reported: T  # it wants the target's raw view: log-probabilities, or a rejection's features


class Row(NamedTuple):
    settings: Settings[float]
    numbers: list[float]  # its rule's
    prompt: list[int]  # these two only if it is penalised
    output: list[int]
    banned: list[int]
    bias: Mapping[int, float] = {}
    constraint: Constraint | None = None


@dataclass(frozen=True)
class House:
    """What is the same in all of an engine's rounds."""

    vocab_size: int
    pivot_scorer: PivotScorer | None
    openers: Tensor  # [vocab] bool, on the device: tokens that only lossless verification may give


class Brief:
    def __init__(
        self,
        house: House,
        rows: list[Row],
        uniforms: NDArray[np.float64],
        rejections: bool,
        device: torch.device,
    ) -> None:
        """uniforms: [rows, slots, 4], for a draft's own draw and then those of `verdict.Chance`."""
        self.house, self.rejections, self.device = house, rejections, device
        self.rows, self.slots = uniforms.shape[:2]
        settings = np.array([row.settings for row in rows], np.float32)
        self.host: Settings[NDArray[Any]] = Settings(*settings.T)
        self.rules = {rule: at for rule, at in RULE_NUMBERS.items() if at in self.host.rule}
        pivoting = [at for rule, at in self.rules.items() if rule.needs_pivot_head]
        arrays = {
            "settings": settings,
            "numbers": table([row.numbers for row in rows], MAX_PARAMETERS, np.float32),
            "uniforms": uniforms,
            "history": table([row.prompt + row.output for row in rows]),
            "weights": table(
                [[PROMPT_USE] * len(row.prompt) + [1] * len(row.output) for row in rows]
            ),
            "banned": _repeated([row.banned for row in rows]),
            "biased": table([[*row.bias] for row in rows]),
            "biases": table([[*row.bias.values()] for row in rows], dtype=np.float32),
            "pivot_rows": np.flatnonzero(np.isin(self.host.rule, pivoting)),
        }
        self._tensors = tensors = on_device(arrays, device)
        self.settings = tensors["settings"]  # [rows, the fields of Settings]
        self.numbers = tensors["numbers"]  # [rows, MAX_PARAMETERS]
        self.uniforms = tensors["uniforms"]
        self.banned = tensors["banned"]  # [rows, n], padded by repeating
        self.pivot_rows = tensors["pivot_rows"]  # [n], those whose rule reads the pivot head
        constraints = {at: row.constraint for at, row in enumerate(rows) if row.constraint}
        self.masks = Masks(constraints, (self.rows, self.slots, house.vocab_size), device)

    @cached_property
    def columns(self) -> Settings[Tensor]:
        """Each [rows, 1]."""
        return Settings(*self.settings.split(1, dim=1))

    @cached_property
    def uses(self) -> Tensor:
        """[rows, vocab]: each token's uses before this round. Empty if no row is penalised."""
        history, weights = self._tensors["history"], self._tensors["weights"]
        if not self.host.penalised.any():
            return history.new_empty(0)
        return history.new_zeros(self.rows, self.house.vocab_size).scatter_add_(1, history, weights)

    @cached_property
    def biases(self) -> Tensor:
        """[rows, vocab]: what is added to each logit. Empty if no row is biased."""
        tokens, values = self._tensors["biased"], self._tensors["biases"]
        if not self.host.biased.any():
            return values.new_empty(0)
        return values.new_zeros(self.rows, self.house.vocab_size).scatter_add_(1, tokens, values)

    @cached_property
    def steered(self) -> bool:
        """Some row is biased or masked."""
        return bool(self.masks.constraints or self.host.biased.any())

    @cached_property
    def cutting(self) -> NDArray[np.bool_]:
        """[rows]: top-k, top-p or min-p applies."""
        host = self.host
        return (host.greedy == 0) & ((host.top_k > 0) | (host.top_p < 1) | (host.min_p > 0))


def _repeated(rows: list[list[int]]) -> NDArray[Any]:
    width = max(1, *map(len, rows))
    return table([(row * width)[:width] for row in rows], width)
