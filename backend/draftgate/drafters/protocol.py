"""The one seam between the engine and a way of drafting.

In each round a sequence is drafted for by one drafter, or by none. A drafter sees a round in two
halves, so that a CUDA graph can hold the second: `stage` on the host, and `propose` on the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from draftgate.runners.launch import Arrays, Launcher
from draftgate.runners.pages import PagePool
from draftgate.runners.protocol import Runner
from draftgate.verify.sampling import Sampler, Scores


class Followed(Protocol):
    """What a drafter sees of a sequence. It is hashable, and its tokens only ever grow."""

    tokens: list[int]
    salt: bytes  # nothing may be shared between sequences whose salts differ
    needs_draft_bonus: bool  # its rule reads the draft's distribution after the last draft too
    k: int  # the most that this round may draft; once the round has run, what it did draft
    width: int  # at least k, and steadier, for a graph's shapes
    doubt: float  # how often its drafts have failed, over how often their `risks` said
    stakes: list[float]  # how likely each slot must be to stand, to be worth it; empty if all are


@dataclass(frozen=True)
class Kit:
    """What the server has loaded, for a drafter to take its parts from."""

    draft: Runner | None
    prefix_reuse: bool
    prefill_tokens: int


class Proposal(NamedTuple):
    """What it holds in other drafters' rows, or past a row's count, is ignored."""

    tokens: Tensor  # [rows, n]
    counts: Tensor  # [rows, 1], each at most the row's k
    scores: Scores | None = None  # at n + 1 slots: exactly what the tokens were drawn from


class Drafter(ABC):
    name: ClassVar[str]  # as a request's `drafter` spells it
    # Without one, drafts are verified losslessly under every rule: there is no aligned model behind
    # them, and they may be copied from text that an attacker wrote.
    has_distribution: ClassVar[bool] = False
    needs_draft_model: ClassVar[bool] = False  # and so is left out under `--draft none`
    stops_early = False  # it obeys `stakes`, and so may be given a larger k
    cache: PagePool | None = None

    def __init__(self, kit: Kit) -> None:  # noqa: B027
        """One serves all the requests of an engine."""

    @abstractmethod
    def risks(self, sequence: Followed, most: int) -> list[float]:
        """For each token that it could draft now, the chance of a rejection there once reached."""

    @abstractmethod
    def stage(self, rows: list[Followed | None], graphed: bool) -> tuple[Hashable, Arrays]:
        """A row is None if it is not this drafter's. Each array has one entry for each row.

        With the arrays' shapes, the first result must decide all that `propose` launches.
        """

    @abstractmethod
    def propose(
        self, shape: Hashable, inputs: dict[str, Tensor], sampler: Sampler, uniforms: Tensor
    ) -> Proposal:
        """inputs: what `stage` gave, perhaps with more rows of zeros; uniforms: [rows, slots].

        Whether it drafts a slot must not depend on the token drawn there: that biases the output.
        """

    # The rest is for a drafter that has a cache, or that takes time.

    def reserve(self, sequence: Followed) -> bool:
        """Make room for k drafts, or return False."""
        return True

    def prefill(self, sequences: list[Followed]) -> set[Followed]:
        """Read up on those that it is about to draft for. Returns those that need another step."""
        return set()

    def commit(self, sequence: Followed, added: int) -> None:  # noqa: B027
        """The round that it drafted has added so many tokens."""

    def release(self, sequence: Followed) -> None:  # noqa: B027
        """The sequence has ended, or must give its pages back for a time."""

    def measure(self, launcher: Launcher, max_batch_size: int) -> None:  # noqa: B027
        """Time itself, before any request, for the next two."""

    def slot_seconds(self, rows: int) -> float:
        """To draft one more token for each of so many rows."""
        return 0

    def prefill_seconds(self, sequence: Followed) -> float:
        return 0
