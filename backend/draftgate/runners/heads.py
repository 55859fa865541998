"""What the loader needs from a draft head: a drafter that reads the target's hidden states.

Each kind of head implements these in a package of its own under `drafters`.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from draftgate.model.checkpoint import Checkpoint
from draftgate.model.linear import Linear
from draftgate.runners.torch_runner import Network, StateSink

# From a weight [outputs, inputs] and its bias [outputs] to a product, and the bytes that it reads.
MakeLinear = Callable[[Tensor, Tensor | None], tuple[Linear, int]]


class HeadNetwork(Network, StateSink, Protocol):
    """The draft's runner calls this as a network, and the target's runner sends it hidden states."""


class HeadWeights(Protocol):
    """A head's weights on the device."""

    embedding: Tensor  # [vocab, hidden], which may be the target's own tensor
    ids: Tensor  # [n], the target's token ids that the head can draft

    def network(self, cache_tokens: int) -> HeadNetwork:
        """Allocates whatever the head keeps for each token of a cache of this size."""


class HeadCheckpoint(Checkpoint):
    standalone = False
    kind: ClassVar[str]  # the name of this kind of head, for messages
    named_shapes: ClassVar[tuple[str, ...]] = ()  # heads with random weights, for timing

    @classmethod
    @abstractmethod
    def open(cls, name: str, target: Checkpoint) -> "HeadCheckpoint | None":
        """Returns None if `name` is not a head of this kind."""

    @property
    @abstractmethod
    def matrix_parameters(self) -> int:
        """The number of its weights, without any embedding."""

    @property
    @abstractmethod
    def state_values_per_token(self) -> int:
        """The hidden-state values that it stores for each cached token, beside keys and values."""

    @abstractmethod
    def load(self, embedding: Tensor, dtype: torch.dtype, make: MakeLinear) -> HeadWeights:
        """embedding: [vocab, hidden], the target's."""
