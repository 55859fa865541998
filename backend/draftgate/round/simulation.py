"""A stand-in for a GPU, for timing the host and the ports without one. It runs no model."""

import time
from collections.abc import Callable

import numpy as np

from draftgate.round.executor import RoundExecutor
from draftgate.round.program import RoundOutput, RoundPlan, RoundProgram
from draftgate.round.stopwatch import Stopwatch
from draftgate.round.streams import Fetch, Fetched
from draftgate.text.streaming import Vocabulary
from draftgate.verify.rejection_sampler import BY_SLOT

AGREEMENT = 0.8  # the chance that a slot accepts, which at k = 5 gives 3.7 tokens a round


class SimulatedExecutor(RoundExecutor):
    """Its rounds queue up as on a CUDA stream, take a fixed time each, and give random tokens.

    The host does all of its usual work. Making the tokens up takes the place of launching a graph.
    """

    def __init__(
        self, program: RoundProgram, stopwatch: Stopwatch, vocabulary: Vocabulary, seconds: float
    ) -> None:
        super().__init__(program, stopwatch)
        self._seconds, self._busy_until = seconds, 0.0
        self._random = np.random.default_rng(0)
        self._tokens = np.setdiff1d(np.arange(vocabulary.size), [*vocabulary.special_or_eos])

    def _start(self, plan: RoundPlan, work: Callable[[], RoundOutput]) -> Fetch:
        k = np.array([each.k for each in plan.sequences])
        slots = 1 + int(k.max())
        accepted = np.minimum(k, self._random.geometric(1 - AGREEMENT, plan.rows) - 1)
        tokens = self._tokens[self._random.integers(len(self._tokens), size=(plan.rows, slots))]
        packed = np.zeros((plan.rows, 1 + len(BY_SLOT) * slots + 2))
        # The draft has read all there is.
        packed[:, 0] = [each.reserved_length for each in plan.sequences]
        packed[:, 1 : 1 + slots] = np.where(np.arange(slots) <= accepted[:, None], tokens, -1)
        packed[:, -1] = k
        tops = [np.zeros((slots, 0, 2)) for _ in plan.top_logprobs]
        end = self._busy_until = max(time.perf_counter(), self._busy_until) + self._seconds

        def fetch() -> Fetched:
            time.sleep(max(0, end - time.perf_counter()))
            return Fetched(slots, [packed, *tops], self._seconds)

        return fetch
