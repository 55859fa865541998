"""What every verifier is: typed parameters, and a ruling on a block."""

from collections.abc import Callable
from enum import IntEnum
from typing import ClassVar, NamedTuple

from torch import Tensor

from draftgate.base.schema import Schema, choices
from draftgate.verify.block import Block

# Beyond this a threshold changes nothing, and it still fits a float32 and an index.
_LARGEST_PARAMETER = 1e9


class Source(IntEnum):
    """A distribution that the token ending a round can be drawn from."""

    TARGET = 0  # q
    RESIDUAL = 1  # (q - p)+, normalised
    ARGMAX = 2  # the target's best token
    DRAFT = 3  # p


class Ruling(NamedTuple):
    accept: Tensor  # [rows, slots], a probability or a bool
    recovery: Source = Source.RESIDUAL
    bonus: Source | Tensor = Source.TARGET  # a Source for each of [rows, slots], if they differ
    # From the emitted tokens to what the request's ledger is charged for each. Both [rows, slots].
    charges: Callable[[Tensor], Tensor] | None = None


class Rule(Schema):
    """One request's verifier.

    The fields are its request parameters. The static method `judge` takes the block and then each
    field as a [rows, 1] tensor, where a named choice is its position in the `Literal`.
    """

    name: ClassVar[str]
    judge: ClassVar[Callable[..., Ruling]]
    needs_draft_bonus: ClassVar[bool] = False
    needs_pivot_head: ClassVar[bool] = False
    judges_guesses: ClassVar[bool] = False  # it is safe on drafts that an attacker may have written
    keeps_ledger: ClassVar[bool] = False

    def rule_params(self) -> list[float]:
        fields = type(self).model_fields
        return [
            choices(fields[name]).index(value)
            if isinstance(value, str)
            else min(value, _LARGEST_PARAMETER)
            for name, value in self
        ]

    @classmethod
    def rule_on(cls, block: Block, rule_params: Tensor) -> Ruling:
        """rule_params: [rows, parameters], each row's `rule_params()`, padded."""
        return cls.judge(block, *rule_params.split(1, dim=1)[: len(cls.model_fields)])
