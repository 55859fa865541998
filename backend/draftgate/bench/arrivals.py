"""Times varied requests that arrive at random, which reveals stalls that a steady batch hides."""

import random
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from draftgate.admission.request import AUTO, AdmissionConfig
from draftgate.base.progress import Report
from draftgate.bench.results import ArrivalsResult
from draftgate.engine.core import Engine
from draftgate.engine.update import Update
from draftgate.verify.rules import RULES

_SAMPLING: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "repetition_penalty": 1.1, "min_tokens": 1},
)


class Arrival(NamedTuple):
    seconds: float  # when the request is due, from the start of the run
    prompt: list[int]
    settings: dict[str, Any]


def usable_verifiers(admission: AdmissionConfig) -> list[str]:
    return [
        name
        for name, rule in RULES.items()
        if admission.has_pivot_head or not rule.needs_pivot_head
    ]


def mixed_settings(
    chance: random.Random, admission: AdmissionConfig, max_tokens: int
) -> dict[str, Any]:
    """Draw a random verifier, drafter and way of sampling. A third of the requests also fix k."""
    settings = chance.choice(_SAMPLING) | {
        "verifier": chance.choice(usable_verifiers(admission)),
        "drafter": chance.choice([AUTO, *admission.drafters]),
        "max_tokens": chance.randint(-(-max_tokens // 4), max_tokens),
        "return_log_probs": chance.random() < 0.2,
        "ignore_eos": True,
    }
    if chance.random() < 1 / 3:
        settings["num_draft_tokens"] = chance.randint(0, admission.largest_k)
    return settings


def time_arrivals(
    engine: Engine, prompts: list[list[int]], max_tokens: int, rate: float, report: Report
) -> list[ArrivalsResult]:
    """Serve the same Poisson arrivals twice: with no drafting, and then with their own settings."""
    chance, seconds, mixed = random.Random(0), 0.0, []
    for prompt in prompts:
        settings = mixed_settings(chance, engine.admission, max_tokens)
        mixed.append(Arrival(seconds=seconds, prompt=prompt, settings=settings))
        seconds += chance.expovariate(rate)
    alone = [each._replace(settings=each.settings | {"num_draft_tokens": 0}) for each in mixed]
    return [
        _serve(engine, name, rate, arrivals, report)
        for name, arrivals in (("target alone", alone), ("mixed", mixed))
    ]


def _serve(
    engine: Engine, name: str, rate: float, arrivals: list[Arrival], report: Report
) -> ArrivalsResult:
    waiting, slowest, began = deque(arrivals), 0.0, time.monotonic()
    answers: list[list[Update]] = []
    while waiting or engine.busy:
        if not engine.busy:
            time.sleep(max(0, began + waiting[0].seconds - time.monotonic()))
        while waiting and began + waiting[0].seconds <= time.monotonic():
            _, prompt, settings = waiting.popleft()
            answers.append([])
            engine.submit(prompt, settings, answers[-1].append)
            report(f"{name} at {rate:g} requests a second", len(answers), len(arrivals))
        stepped = time.monotonic()
        engine.step()
        slowest = max(slowest, time.monotonic() - stepped)
    seconds, summaries = time.monotonic() - began, [answer[-1].result() for answer in answers]

    firsts, lasts = (
        np.array([each.times[f"{event}_token_time_ns"] / 1e9 - began for each in summaries])
        for event in ("first", "last")
    )
    tokens = np.array([each.generated for each in summaries])
    # Count from when a request was due, since one that falls due during a step is submitted late.
    waits = firsts - [each.seconds for each in arrivals]
    return ArrivalsResult(
        name=name,
        rate=rate,
        requests=len(arrivals),
        tokens=int(tokens.sum()),
        seconds=seconds,
        first_token_milliseconds=_median_and_tail(waits),
        per_token_milliseconds=_median_and_tail((lasts - firsts) / np.maximum(1, tokens - 1)),
        slowest_step_milliseconds=slowest * 1e3,
    )


def _median_and_tail(seconds: Any) -> tuple[float, float]:
    median, tail = np.percentile(seconds, [50, 95]) * 1e3
    return median, tail
