"""The base of drafters that work on the host, and give tokens with no distribution."""

from abc import abstractmethod
from collections.abc import Hashable

import numpy as np
from torch import Tensor

from draftgate.drafters.protocol import Drafter, Followed, Proposal
from draftgate.runners.launch import Arrays, table
from draftgate.verify.sampling import Sampler


class GuessingDrafter(Drafter):
    @abstractmethod
    def guess(self, sequence: Followed, most: int) -> list[tuple[int, float]]:
        """Up to `most` next tokens, each with its risk. It is asked more than once a round."""

    def risks(self, sequence: Followed, most: int) -> list[float]:
        return [risk for _, risk in self.guess(sequence, most)]

    def stage(self, rows: list[Followed | None], graphed: bool) -> tuple[Hashable, Arrays]:
        guesses = [[token for token, _ in self.guess(row, row.k)] if row else [] for row in rows]
        width = max(row.width for row in rows if row) if graphed else 1
        return None, {
            "tokens": table(guesses, width),
            "counts": np.array([[len(each)] for each in guesses]),
        }

    def propose(
        self, shape: Hashable, inputs: dict[str, Tensor], sampler: Sampler, uniforms: Tensor
    ) -> Proposal:
        return Proposal(inputs["tokens"], inputs["counts"])
