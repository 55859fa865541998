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
_MOST_SURPRISE = 100  # for a token whose probability rounds to 0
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
    """Noting is cheap. `flush` is not, since each write is a call into Triton."""

    def __init__(self, instance: str, engine: Engine | None = None) -> None:
        self._instance, self._engine = instance, engine
        self._notes: deque[tuple[str, float, dict[str, str]]] = deque()
        self._shown: dict[str, float] = {}
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, ...], Any] = {}
        self._enabled = True
        self._flushing = threading.Lock()
        # From 0, or `rate` would miss each one's first event.
        for reason in _REASONS.values():
            self._note("refusals_total", 0, reason=reason)
        self._note("request_log_lost_total", 0)
        if engine:
            for name in ("failures_total", "rounds_total", "reload_failed"):
                self._note(name, 0)
            for drafter in engine.drafters:
                self._note("drafted_by_total", 0, drafter=drafter)
            for path in get_args(FastPath):
                self._note("fallback", int(path in engine.pair.fallbacks), path=path)

    def reloaded(self, succeeded: bool) -> None:
        self._note("reload_failed", int(not succeeded))

    def lost_log_line(self) -> None:
        self._note("request_log_lost_total", 1)
        self.flush()

    def refused(self, error: Exception) -> None:
        reason = next(name for kind, name in _REASONS.items() if isinstance(error, kind))
        self._note("refusals_total", 1, reason=reason)

    def ended(self, update: Update) -> None:
        summary = update.summary
        if isinstance(update.error, RequestError):  # its grammar is at fault
            self.refused(update.error)
            return
        if summary is None:
            self._note("failures_total", 1)
            return
        receipt, verifier = summary.receipt, summary.receipt["verifier"]
        self._note("requests_total", 1, verifier=verifier, finish_reason=summary.finish_reason)
        self._note("preemptions_total", receipt["preemptions"])
        self._note("prompt_tokens_total", update.prompt_tokens)
        tokens = {
            "output": summary.generated,
            "drafted": summary.drafted,
            "accepted": summary.accepted,
            "relaxed": receipt["relaxed_tokens"],
        }
        for kind, count in tokens.items():
            self._note(f"{kind}_tokens_total", count, verifier=verifier)
        surprises = [min(max(0, -each), _MOST_SURPRISE) for each in summary.relaxed_log_probs]
        unlikely = sum(each > _UNLIKELY for each in surprises)
        self._note("relaxed_surprise_total", sum(surprises), verifier=verifier)
        self._note("relaxed_unlikely_total", unlikely, verifier=verifier)
        self._note("rounds_total", receipt["rounds"])
        for drafter, counts in receipt["by_position"].items():
            self._note("drafted_by_total", receipt["drafted_by"][drafter], drafter=drafter)
            for kind, by_position in counts.items():
                for position, count in enumerate(by_position, 1):
                    self._note(f"{kind}_at_total", count, drafter=drafter, position=str(position))

        def between(name: str, first: str, second: str, steps: int = 1) -> None:
            began, ended = (summary.times.get(f"{each}_time_ns") for each in (first, second))
            if began is not None and ended is not None and steps > 0:
                self._note(name, (ended - began) / 1e9 / steps)

        between("queue_seconds", "arrival", "first_scheduled")
        between("first_token_seconds", "arrival", "first_token")
        between("per_token_seconds", "first_token", "last_token", summary.generated - 1)

    def flush(self) -> None:
        with self._flushing:
            self._flush()

    def _flush(self) -> None:
        if self._engine:
            while self._engine.batch_sizes:
                self._note("batch_size", self._engine.batch_sizes.popleft())
            for name, value in self._engine.occupancy._asdict().items():
                if self._shown.get(name) != value:
                    self._note(name, value)
                    self._shown[name] = value
        for name, value, labels in self._take_notes():
            try:
                if self._enabled:
                    self._write(name, value, labels)
            except pb.TritonModelException as error:  # as under --allow-metrics=false
                _log.warning("serving without metrics: %s", error)
                self._enabled = False

    def close(self) -> None:
        self._metrics.clear()  # Triton wants them gone before their families
        self._families.clear()

    def _take_notes(self) -> Iterator[tuple[str, float, dict[str, str]]]:
        """With each counter's increments as one."""
        sums: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        while self._notes:
            name, value, labels = self._notes.popleft()
            if name in _COUNTERS:
                sums[name, tuple(labels.items())] += value
            else:
                yield name, value, labels
        for (name, pairs), total in sums.items():
            if total or (name, *dict(pairs).values()) not in self._metrics:
                yield name, total, dict(pairs)

    def _note(self, name: str, value: float, **labels: str) -> None:
        self._notes.append((name, value, labels))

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
