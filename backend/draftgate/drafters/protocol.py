"""The one seam between the engine and a way of drafting.

In each round a sequence is drafted for by one drafter, or by none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from draftgate.base.options import MAX_DRAFT_TOKENS
from draftgate.runners.heads import HeadNetwork
from draftgate.runners.pages import PagePool, PageTable
from draftgate.runners.protocol import Runner
from draftgate.text.constraint import Constraint
from draftgate.verify.rejection_sampler import RejectionSampler

# The device keeps this many of each sequence's last tokens, which is all that a round can add.
RECENT_TOKENS = MAX_DRAFT_TOKENS + 1


class SequenceView(Protocol):
    """What a drafter sees of a sequence. It is hashable, and its tokens only ever grow."""

    tokens: list[int]
    max_length: int
    pending_tokens: (
        int  # the most tokens that a round which the host has not read yet may add to them
    )
    target: PageTable  # how far the target has read them, and into which pages
    salt: bytes  # nothing may be shared between sequences whose salts differ
    constraint: Constraint | None  # a draft that it forbids is rejected, whoever made it
    needs_draft_bonus: bool  # its rule reads the draft's distribution after the last draft too
    k: int  # the most that this round may draft
    calibration: (
        float  # how often its drafts have failed, over how often their `rejection_probs` said
    )
    min_acceptance: list[
        float
    ]  # how likely each slot must be to stand, to be worth it; empty if all are

    @property
    def drafter(self) -> "Drafter | None":
        """The one that was last chosen for it."""

    @property
    def reach(self) -> int:
        """The tokens that a cache must have room for in the coming round."""


@dataclass(frozen=True)
class DrafterResources:
    """What the server has loaded, for a drafter to take its parts from."""

    draft: Runner | None
    prefix_reuse: bool
    prefill_tokens: int
    head: HeadNetwork | None = None  # the draft's network, if it is a head


class DraftInputs(NamedTuple):
    """A round's rows, as the device holds them. Every tensor is int64."""

    k: Tensor  # [rows], 0 where the row is not this drafter's
    needs_bonus: Tensor  # [rows], each row's `needs_draft_bonus`
    lengths: Tensor  # [rows]
    recent: Tensor  # [rows, RECENT_TOKENS], each sequence's last tokens
    computed: Tensor  # [rows], the tokens that are in the drafter's cache
    pages: Tensor  # [rows, pages], the block table of the drafter's cache
    target_pages: Tensor  # [rows, pages]
    guesses: Tensor  # [rows, MAX_DRAFT_TOKENS], from `Drafter.guesses`
    width: int  # no k is larger
    # None where the row is not this drafter's. While a CUDA graph is captured the list is empty,
    # and the work may depend on the shapes alone.
    sequences: list[SequenceView | None]


class Proposal(NamedTuple):
    """Other drafters' rows hold zeros. Past a row's count, a token may be any valid id."""

    tokens: Tensor  # [rows, n], where n is the inputs' width, unless the drafter stopped early
    counts: Tensor  # [rows], each at most the row's k
    read: Tensor | None = None  # [rows], the tokens and drafts that it added to its cache


class Drafter(ABC):
    name: ClassVar[str]  # as a request's `drafter` spells it
    # Without one, drafts are verified losslessly under every rule: there is no aligned model behind
    # them, and they may be copied from text that an attacker wrote.
    has_distribution: ClassVar[bool] = False
    needs_draft_model: ClassVar[bool] = False  # and so is left out under `--draft none`
    step_width: ClassVar[int] = 0  # the most tokens that its model reads in one pass of a round
    stops_early = False  # it obeys `min_acceptance`, and so may be given a larger k
    cache: PagePool | None = None

    def __init__(self, resources: DrafterResources) -> None:  # noqa: B027
        """One serves all the requests of an engine."""

    @abstractmethod
    def rejection_probs(self, sequence: SequenceView, most: int) -> list[float]:
        """For each token that it could draft now, the chance of a rejection there once reached."""

    @abstractmethod
    def propose(self, inputs: DraftInputs, sampler: RejectionSampler) -> Proposal:
        """Its part of the round's program. One with a distribution draws through `sampler`.

        Whether it drafts a slot must not depend on the token drawn there: that biases the output.
        """

    def guesses(self, sequence: SequenceView) -> list[int]:
        """The drafts of a drafter that works on the host. They are sent with the round."""
        return []

    # The rest is for a drafter that has a cache, or that takes time.

    def page_table(self, sequence: SequenceView) -> PageTable | None:
        """The sequence's share of its cache, which the device's state follows."""
        return None

    def can_run_ahead(self, sequence: SequenceView) -> bool:
        """Whether it can do without the tokens of the round in flight, which only the device has."""
        return False

    def graph_width(self, sequence: SequenceView) -> int:
        """The least k that a CUDA graph must have been captured for, to draft for this sequence."""
        return sequence.k

    def reserve(self, sequence: SequenceView) -> bool:
        """Make room for k drafts, or return False."""
        return True

    def prefill(self, sequences: list[SequenceView]) -> set[SequenceView]:
        """Read up on those that it is about to draft for. Returns those that need another step."""
        return set()

    def commit(self, sequence: SequenceView, computed: int) -> None:  # noqa: B027
        """The round that it drafted is committed, and by the device's count left so many tokens in
        its cache. The sequence may have kept fewer."""

    def release(self, sequence: SequenceView) -> None:  # noqa: B027
        """The sequence has ended, or must give its pages back for a time."""

    def measure(self, max_batch_size: int) -> None:  # noqa: B027
        """Time itself, before any request, for the next two."""

    def slot_seconds(self, rows: int) -> float:
        """To draft one more token for each of so many rows."""
        return 0

    def prefill_seconds(self, sequence: SequenceView) -> float:
        return 0
