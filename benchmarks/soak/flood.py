"""One key floods the server while another sends short requests. How many rounds do those wait?"""

import re
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.soak.traffic import SECRETS, Traffic

FEW_ROUNDS = 5

_FLOODERS, _SHORT_REQUESTS = 3, 20
_TIMEOUT_SECONDS = 120
_RETRY_SECONDS = 0.2
# Three of these are more than the batch and the queue hold, and each answer takes 200 rounds.
_HEAVY = {"text_input": "flood", "num_return_sequences": 96, "max_tokens": 200, "stream": True}
_HEAVY |= {"ignore_eos": True, "num_draft_tokens": 0, "temperature": 1}
_SHORT = {"text_input": "hello", "max_tokens": 2, "timeout_s": 10, "return_perf_metrics": True}


class Flood(NamedTuple):
    rounds_waited: list[float]  # how long each short request waited to join the batch
    failure: str | None  # the ending of the first short request that was not served

    @property
    def median_wait(self) -> float:
        return statistics.median(self.rounds_waited)

    @property
    def faults(self) -> list[str]:
        if self.failure:
            return [f"under another key's flood, a short request ended with: {self.failure}"]
        if self.median_wait > FEW_ROUNDS:
            return [
                f"under another key's flood, short requests waited {self.median_wait:.0f} rounds"
            ]
        return []


def flood(traffic: Traffic) -> Flood:
    over, flowing = threading.Event(), threading.Event()
    with ThreadPoolExecutor(_FLOODERS) as pool:
        flooders = [pool.submit(_keep_full, traffic, flowing, over) for _ in range(_FLOODERS)]
        try:
            if not flowing.wait(_TIMEOUT_SECONDS):
                raise RuntimeError("the flood was never served")
            rounds, began = _rounds(traffic), time.monotonic()
            waits, failure = _short_requests(traffic)
            round_seconds = (time.monotonic() - began) / max(1, _rounds(traffic) - rounds)
        finally:
            over.set()
        for each in flooders:
            each.result()
    return Flood([seconds / round_seconds for seconds in waits], failure)


def _keep_full(traffic: Traffic, flowing: threading.Event, over: threading.Event) -> None:
    url, body = traffic.ensemble("generate_stream"), _HEAVY | {"api_key": SECRETS["tool"]}
    while not over.wait(_RETRY_SECONDS):
        with traffic.http.stream("POST", url, json=body, timeout=_TIMEOUT_SECONDS) as reply:
            for _ in reply.iter_bytes() if reply.is_success else ():
                flowing.set()
                if over.is_set():
                    break


def _short_requests(traffic: Traffic) -> tuple[list[float], str | None]:
    """Return the seconds that each request waited, and the first failure, which ends the run."""
    url, body = traffic.ensemble("generate"), _SHORT | {"api_key": SECRETS["public"]}
    waits: list[float] = []
    for _ in range(_SHORT_REQUESTS):
        reply = traffic.http.post(url, json=body, timeout=_TIMEOUT_SECONDS).json()
        if (ending := reply.get("error") or reply["finish_reason"]) not in ("length", "stop"):
            return waits, ending
        waits.append((reply["first_scheduled_time_ns"] - reply["arrival_time_ns"]) / 1e9)
    return waits, None


def _rounds(traffic: Traffic) -> float:
    """Return how many rounds the engine has run so far."""
    address = traffic.address
    metrics = traffic.http.get(f"http://{address.authority(address.metrics_port)}/metrics").text
    return sum(map(float, re.findall(r"^draftgate_batch_size_count\S* (\S+)", metrics, re.M)))
