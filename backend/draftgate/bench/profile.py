"""Where a round's time goes, with every verifier in the batch and sampling on."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from draftgate.base.options import MAX_STRICT_TOKENS, Limits, ModelOptions
from draftgate.bench.results import RoundProfile
from draftgate.engine.core import Engine, Pair
from draftgate.runners.launch import Arrays, Launcher, Work
from draftgate.runners.protocol import Batch, Output, Runner, Want
from draftgate.runners.timing import seconds_of
from draftgate.verify.rules import RULES

_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "end_id": -1, "strict_tokens": 0}
_MOST_ROUNDS = 32


class _Stopwatch:
    """A launcher that times the device's part of each round."""

    def __init__(self, launcher: Launcher, device: torch.device) -> None:
        self._launcher, self._device = launcher, device
        self.seconds: list[float] = []

    def __call__(self, key: Hashable, work: Work, arrays: Arrays) -> Tensor:
        results: list[Tensor] = []
        self.seconds.append(
            seconds_of(lambda: results.append(self._launcher(key, work, arrays)), self._device)
        )
        return results[0]


class _Canned:
    """A runner whose passes cost nothing, so that what is left of a round is its verification."""

    mixes_prefill = False

    def __init__(self, runner: Runner, logits: Tensor, hidden: Tensor | None) -> None:
        """logits: [rows, k + 1, vocab]; hidden: [rows, k + 1, hidden]."""
        self.device, self.capacity, self.capturable = (
            runner.device,
            runner.capacity,
            runner.capturable,
        )
        self._logits, self._hidden = logits, hidden

    def forward(self, batch: Batch, want: Want) -> Output:
        rows, width = batch.tokens.shape
        width = {Want.NONE: 0, Want.LAST: 1, Want.ALL: width}[want]
        hidden = None if self._hidden is None else self._hidden[:rows, :width]
        return Output(self._logits[:rows, :width], hidden)

    def bytes_read(self, cached_tokens: int) -> int:
        return 0


def profile_round(
    pair: Pair, options: ModelOptions, rows: int, context: int, k: int, max_tokens: int
) -> RoundProfile:
    # With the prompts read in one step, every later step is a round of the whole batch.
    options = options.model_copy(update={"prefill_tokens": rows * context})
    common = _SAMPLING | {"num_draft_tokens": k, "max_tokens": max_tokens}
    mixed = [
        common | {"verifier": name}
        for name, rule in RULES.items()
        if pair.pivot_scorer or not rule.needs_pivot_head
    ]

    def timed(models: Pair, settings: Sequence[dict[str, Any]]) -> tuple[float, float]:
        return _median_round(Engine(models, options, Limits.for_own_use()), settings, rows, context)

    whole, on_device = timed(pair, mixed)
    _, verifying = timed(_without_models(pair, rows, k), mixed)
    # At epsilon 0 the correction changes no token, so both sides do equal work.
    bare = common | {"verifier": "lossy", "epsilon": 0}
    corrected = bare | {"strict_tokens": MAX_STRICT_TOKENS}
    return RoundProfile(
        batch_size=rows,
        round_milliseconds=whole * 1e3,
        verification_share=verifying / whole,
        host_share=1 - on_device / whole,
        correction_cost=timed(pair, [corrected])[0] / timed(pair, [bare])[0] - 1,
    )


def _without_models(pair: Pair, rows: int, k: int) -> Pair:
    def noise(size: int) -> Tensor:
        # Twice the size, since a graph rounds both up.
        return torch.randn(2 * rows, 2 * (k + 1), size, device=pair.target.device)

    tap = getattr(pair.pivot_scorer, "hidden", None)
    return replace(
        pair,
        target=_Canned(
            pair.target, noise(pair.vocabulary.size), noise(tap.in_features) if tap else None
        ),
        draft=pair.draft and _Canned(pair.draft, noise(pair.vocabulary.size), None),
    )


def _median_round(
    engine: Engine, settings: Sequence[dict[str, Any]], rows: int, context: int
) -> tuple[float, float]:
    """Seconds for a whole step, and for the device's part of it."""
    device = engine.pair.target.device
    engine.launcher = stopwatch = _Stopwatch(engine.launcher, device)
    ended: list[Any] = []
    for seed, each in zip(range(rows), cycle(settings)):
        engine.submit([1] * context, each | {"seed": seed}, ended.append)
    steps: list[float] = []
    while not ended and len(steps) < _MOST_ROUNDS:
        steps.append(seconds_of(engine.step, device))
    for update in ended:
        update.result()
    first = min(1, len(steps) - 1)  # that step read the prompts too
    return statistics.median(steps[first:]), statistics.median(stopwatch.seconds[first:])
