"""The one seam between the engine and a way of drafting.

In each round a sequence is drafted for by one drafter, or by none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from draftgate.runners.pages import Holding, PagePool
from draftgate.runners.protocol import Runner
from draftgate.runners.relay import Relay
from draftgate.text.constraint import Constraint
from draftgate.verify.referee import Referee


class Followed(Protocol):
    """What a drafter sees of a sequence. It is hashable, and its tokens only ever grow."""

    tokens: list[int]
    target: Holding  # how far the target has read them, and into which pages
    salt: bytes  # nothing may be shared between sequences whose salts differ
    constraint: Constraint | None  # a draft that it forbids is rejected, whoever made it
    needs_draft_bonus: bool  # its rule reads the draft's distribution after the last draft too
    k: int  # the most that this round may draft; once the round has run, what it did draft
    doubt: float  # how often its drafts have failed, over how often their `risks` said
    stakes: list[float]  # how likely each slot must be to stand, to be worth it; empty if all are


@dataclass(frozen=True)
class Kit:
    """What the server has loaded, for a drafter to take its parts from."""

    draft: Runner | None
    prefix_reuse: bool
    prefill_tokens: int
    relay: Relay | None = None  # if the draft is an EAGLE-3 head


class Proposal(NamedTuple):
    """Other drafters' rows hold zeros. Past a row's count, a token may be any valid id."""

    tokens: Tensor  # [rows, n], where n is the largest k, unless the drafter stopped early
    counts: Tensor  # [rows], each at most the row's k


class Drafter(ABC):
    name: ClassVar[str]  # as a request's `drafter` spells it
    # Without one, drafts are verified losslessly under every rule: there is no aligned model behind
    # them, and they may be copied from text that an attacker wrote.
    has_distribution: ClassVar[bool] = False
    needs_draft_model: ClassVar[bool] = False  # and so is left out under `--draft none`
    reads_target: ClassVar[bool] = False  # that model must be an EAGLE-3 head, or must not
    stops_early = False  # it obeys `stakes`, and so may be given a larger k
    cache: PagePool | None = None

    def __init__(self, kit: Kit) -> None:  # noqa: B027
        """One serves all the requests of an engine."""

    @abstractmethod
    def risks(self, sequence: Followed, most: int) -> list[float]:
        """For each token that it could draft now, the chance of a rejection there once reached."""

    @abstractmethod
    def propose(self, rows: list[Followed | None], referee: Referee) -> Proposal:
        """A row is None if it is not this drafter's. One with a distribution draws through `referee`.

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

    def measure(self, max_batch_size: int) -> None:  # noqa: B027
        """Time itself, before any request, for the next two."""

    def slot_seconds(self, rows: int) -> float:
        """To draft one more token for each of so many rows."""
        return 0

    def prefill_seconds(self, sequence: Followed) -> float:
        return 0
