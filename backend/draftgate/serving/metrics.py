"""Prometheus metrics, on Triton's own port. No label ever holds a client's text."""

import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, get_args

import triton_python_backend_utils as pb

from draftgate.base.errors import OverloadedError, RequestError, ServerError, UnauthorizedError
from draftgate.base.fallbacks import FastPath
from draftgate.engine.core import Engine
from draftgate.engine.update import Update

_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_UNLIKELY = -math.log(0.01)
_MAX_SURPRISE = 100  # in nats; the value for a token whose probability rounds to 0
_REASONS: dict[Any, str] = {
    OverloadedError: "overloaded",
    UnauthorizedError: "unauthorized",
    RequestError | ServerError: "invalid",
    Exception: "unhealthy",
}
_GAUGES = {
    "running_requests": "Requests in the batch",
    "waiting_requests": "Requests in the queue",
    "target_pages_in_use": "Pages of the target's KV cache that requests hold",
    "draft_pages_in_use": "Pages of the draft's KV cache that requests hold",
    "kv_cache_use": "The share of the fuller KV cache that requests hold",
    "fallback": "1 for a fast path that failed at start-up, so that a slower one serves",
    "reload_failed": "1 if the last reload was refused, so that older files are in force",
}
_COUNTERS = {
    "requests_total": "Requests that ended, by verifier and finish reason",
    "failures_total": "Requests that were accepted and then failed",
    "refusals_total": "Requests that were refused, as invalid, unauthorized, overloaded or unhealthy",
    "request_log_lost_total": "Lines that could not be written to the request log",
    "preemptions_total": "Times that a request lost its KV cache to an older one",
    "prompt_tokens_total": "Prompt tokens of ended requests",
    "output_tokens_total": "Output tokens, by verifier",
    "drafted_tokens_total": "Drafted tokens, by verifier",
    "accepted_tokens_total": "Accepted drafts, by verifier",
    "relaxed_tokens_total": "Tokens that lossless verification would not have given, by verifier",
    "relaxed_surprise_total": "Minus the target's log-probability of relaxed tokens, by verifier",
    "relaxed_unlikely_total": "Relaxed tokens to which the target gave under 1%, by verifier",
    "rounds_total": "Rounds of ended requests, whether they drafted or not",
    "drafted_by_total": "Drafted tokens, by drafter",
    "drafted_at_total": "Drafted tokens, by drafter and position in the block",
    "accepted_at_total": "Accepted drafts, by drafter and position in the block",
}
_HISTOGRAMS = {
    "queue_seconds": ("From arrival to a place in the batch", _SECONDS),
    "first_token_seconds": ("From arrival to the first token", _SECONDS),
    "per_token_seconds": ("A request's mean time per token after its first", _SECONDS),
    "batch_size": ("Requests in a round", [1, 2, 4, 8, 16, 32, 64, 128, 256]),
}

_log = logging.getLogger(__name__)


class Metrics:
    """Recording a value only queues it. `flush` writes the queue, with a call into Triton for each."""

    def __init__(self, instance: str, engine: Engine | None = None) -> None:
        self._instance, self._engine = instance, engine
        self._pending: deque[tuple[str, float, dict[str, str]]] = deque()
        self._gauge_values: dict[str, float] = {}
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, ...], Any] = {}
        self._enabled = True
        self._flushing = threading.Lock()
        # Each series starts at 0, or Prometheus's `rate` would miss its first event.
        for reason in _REASONS.values():
            self._record("refusals_total", 0, reason=reason)
        self._record("request_log_lost_total", 0)
        if engine:
            for name in ("failures_total", "rounds_total", "reload_failed"):
                self._record(name, 0)
            for drafter in engine.drafters:
                self._record("drafted_by_total", 0, drafter=drafter)
            for path in get_args(FastPath):
                self._record("fallback", int(path in engine.pair.fallbacks), path=path)

    def reloaded(self, succeeded: bool) -> None:
        self._record("reload_failed", int(not succeeded))

    def lost_log_line(self) -> None:
        self._record("request_log_lost_total", 1)
        self.flush()

    def refused(self, error: Exception) -> None:
        reason = next(name for kind, name in _REASONS.items() if isinstance(error, kind))
        self._record("refusals_total", 1, reason=reason)

    def ended(self, update: Update) -> None:
        summary = update.summary
        if isinstance(update.error, RequestError):  # the request's own grammar failed
            self.refused(update.error)
            return
        if summary is None:
            self._record("failures_total", 1)
            return
        receipt, verifier = summary.receipt, summary.receipt["verifier"]
        self._record("requests_total", 1, verifier=verifier, finish_reason=summary.finish_reason)
        self._record("preemptions_total", receipt["preemptions"])
        self._record("prompt_tokens_total", update.prompt_tokens)
        tokens = {
            "output": summary.generated,
            "drafted": summary.drafted,
            "accepted": summary.accepted,
            "relaxed": receipt["relaxed_tokens"],
        }
        for kind, count in tokens.items():
            self._record(f"{kind}_tokens_total", count, verifier=verifier)
        surprises = [min(max(0, -each), _MAX_SURPRISE) for each in summary.relaxed_log_probs]
        unlikely = sum(each > _UNLIKELY for each in surprises)
        self._record("relaxed_surprise_total", sum(surprises), verifier=verifier)
        self._record("relaxed_unlikely_total", unlikely, verifier=verifier)
        self._record("rounds_total", receipt["rounds"])
        for drafter, counts in receipt["by_position"].items():
            self._record("drafted_by_total", receipt["drafted_by"][drafter], drafter=drafter)
            for kind, by_position in counts.items():
                for position, count in enumerate(by_position, 1):
                    self._record(f"{kind}_at_total", count, drafter=drafter, position=str(position))

        for name, first, second, steps in (
            ("queue_seconds", "arrival", "first_scheduled", 1),
            ("first_token_seconds", "arrival", "first_token", 1),
            ("per_token_seconds", "first_token", "last_token", summary.generated - 1),
        ):
            if (seconds := summary.seconds_between(first, second)) is not None and steps > 0:
                self._record(name, seconds / steps)

    def flush(self) -> None:
        with self._flushing:
            if self._engine:
                self._sample(self._engine)
            for name, value, labels in self._take_pending():
                try:
                    if self._enabled:
                        self._write(name, value, labels)
                except pb.TritonModelException as error:  # as under --allow-metrics=false
                    _log.warning("serving without metrics: %s", error)
                    self._enabled = False

    def close(self) -> None:
        self._metrics.clear()  # Triton requires that metrics are freed before their families
        self._families.clear()

    def _sample(self, engine: Engine) -> None:
        while engine.batch_sizes:
            self._record("batch_size", engine.batch_sizes.popleft())
        for name, value in engine.occupancy._asdict().items():
            if self._gauge_values.get(name) != value:
                self._record(name, value)
                self._gauge_values[name] = value

    def _take_pending(self) -> Iterator[tuple[str, float, dict[str, str]]]:
        """Empty the queue, adding up each counter's increments into one."""
        sums: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        while self._pending:
            name, value, labels = self._pending.popleft()
            if name in _COUNTERS:
                sums[name, tuple(labels.items())] += value
            else:
                yield name, value, labels
        for (name, pairs), total in sums.items():
            if total or (name, *dict(pairs).values()) not in self._metrics:
                yield name, total, dict(pairs)

    def _record(self, name: str, value: float, **labels: str) -> None:
        self._pending.append((name, value, labels))

    def _write(self, name: str, value: float, labels: dict[str, str]) -> None:
        options: dict[str, Any] = {}
        if name in _HISTOGRAMS:
            description, options["buckets"] = _HISTOGRAMS[name]
            kind, action = pb.MetricFamily.HISTOGRAM, "observe"
        elif name in _GAUGES:
            description, kind, action = _GAUGES[name], pb.MetricFamily.GAUGE, "set"
        else:
            description, kind, action = _COUNTERS[name], pb.MetricFamily.COUNTER, "increment"
        if name not in self._families:
            self._families[name] = pb.MetricFamily(f"draftgate_{name}", description, kind)
        key = name, *labels.values()
        if key not in self._metrics:
            labels = labels | {"model_instance": self._instance}
            self._metrics[key] = self._families[name].Metric(labels=labels, **options)
        getattr(self._metrics[key], action)(value)
