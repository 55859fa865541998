"""The timings and counts of one request, as its client saw them."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel

from draftgate.base.errors import DraftgateError


class Sample(BaseModel):
    label: str
    began: float  # Unix time
    latency_ms: float = 0
    ttft_ms: float | None = None
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    synthetic: bool = False
    quantization: dict[str, str] = {}
    generator_cpu: float = 0  # the share of a core that the load generator used meanwhile
    error: str | None = None

    @property
    def tpot_ms(self) -> float | None:
        """Time per output token, after the first."""
        if self.ttft_ms is None or self.tokens < 2:
            return None
        return (self.latency_ms - self.ttft_ms) / (self.tokens - 1)


def measure(
    label: str, events: Iterable[dict[str, Any]], clock: Callable[[], float] = time.perf_counter
) -> Sample:
    """Time one request. `events` must send the request when it is first iterated."""
    sample = Sample(label=label, began=time.time())
    began, cpu_began = clock(), time.process_time()
    last: dict[str, Any] = {}
    try:
        for last in events:
            sample.latency_ms = (clock() - began) * 1e3
            sample.tokens += last["num_output_tokens"]  # an event holds one or more rounds' tokens
            if sample.tokens and sample.ttft_ms is None:
                sample.ttft_ms = sample.latency_ms
        if last.get("finish_reason") not in ("stop", "length"):
            reason = last.get("finish_reason", "no last event")
            raise DraftgateError(f"the answer was cut short: {reason}")
        sample.drafted = last["total_draft_tokens"]
        sample.accepted = last["total_accepted_draft_tokens"]
        sample.rounds = last["receipt"]["rounds"]
        sample.synthetic = last["receipt"].get("synthetic_acceptance", False)
        kinds = ("quantize", "quantize_draft")
        sample.quantization = {name: last["receipt"].get(name, "none") for name in kinds}
    except (DraftgateError, KeyError, ValueError) as error:
        sample.latency_ms = (clock() - began) * 1e3
        ours = isinstance(error, DraftgateError)
        sample.error = str(error) if ours else f"not a draftgate response: {error!r}"
    sample.generator_cpu = (time.process_time() - cpu_began) * 1e3 / max(sample.latency_ms, 1)
    return sample
