"""The updates in which the engine reports an answer's progress to whoever submitted the request."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from draftgate.base.errors import DraftgateError
from draftgate.text.calls import Event
from draftgate.text.events import joined

FinishReason = Literal["stop", "length", "cancelled", "timeout"]


@dataclass(frozen=True)
class Rejection:
    """A rejected draft token, with the features that a pivot head would have been given for it."""

    token: int
    scalars: list[float]
    hidden: list[float]


class DraftCounts:
    """Counts a request's drafted and accepted tokens, by drafter and by position in the round."""

    def __init__(self) -> None:
        self._rounds: defaultdict[tuple[str, int, int], int] = defaultdict(int)

    def add(self, drafter: str, drafted: int, accepted: int) -> None:
        """Record one round."""
        if drafted:
            self._rounds[drafter, drafted, accepted] += 1

    def total(self, kind: Literal["drafted", "accepted"]) -> int:
        return sum(sum(counts[kind]) for counts in self._by_position().values())

    def for_receipt(self) -> dict[str, Any]:
        by_position = self._by_position()
        totals = {name: sum(counts["drafted"]) for name, counts in by_position.items()}
        return {"drafted_by": totals, "by_position": by_position}

    def _by_position(self) -> dict[str, dict[str, list[int]]]:
        by_position: dict[str, dict[str, list[int]]] = {}
        for (drafter, drafted, accepted), rounds in self._rounds.items():
            counts = by_position.setdefault(drafter, {"drafted": [], "accepted": []})
            for kind, count in (("drafted", drafted), ("accepted", accepted)):
                counts[kind] += [0] * (drafted - len(counts[kind]))
                for position in range(count):
                    counts[kind][position] += rounds
        return by_position


@dataclass(frozen=True)
class AnswerSummary:
    finish_reason: FinishReason
    generated: int
    drafted: int
    accepted: int
    receipt: dict[str, Any]
    perf_metrics: dict[str, int] | None
    rejection: Rejection | None  # set if a request with `until_rejection` ended at one
    times: dict[str, int] = field(compare=False)  # monotonic nanoseconds, always recorded
    # The target's log-probability of each relaxed token.
    relaxed_log_probs: list[float] = field(default_factory=list, compare=False)

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    def seconds_between(self, first: str, second: str) -> float | None:
        """Return the time between two of `times`, or None if the request never reached both."""
        began, ended = self.times.get(f"{first}_time_ns"), self.times.get(f"{second}_time_ns")
        return None if began is None or ended is None else (ended - began) / 1e9


@dataclass
class Update:
    """What is new in one answer since its last update. The final update has a summary or an error."""

    prompt_tokens: int
    index: int = 0  # which of the request's `answers` this update belongs to
    answers: int = 1
    text: str = ""
    echoed_ids: list[int] = field(default_factory=list)  # the prompt, if it is echoed
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] | None = None
    cum_log_prob: float = 0.0
    events: list[Event] | None = None
    entries: dict[str, list[Any]] = field(default_factory=dict)  # lists of log-probabilities
    summary: AnswerSummary | None = None
    error: DraftgateError | None = None

    @property
    def final(self) -> bool:
        return self.summary is not None or self.error is not None

    def result(self) -> AnswerSummary:
        """Return the final update's summary, or raise its error."""
        if self.summary is None:
            raise self.error or ValueError("the request has not ended")
        return self.summary

    def outputs(self) -> dict[str, Any]:
        """Return the values under the names of the Triton outputs, or raise the update's error."""
        values: dict[str, Any] = {
            "text_output": self.text,
            "output_ids": self.echoed_ids + self.token_ids,
            "num_input_tokens": self.prompt_tokens,
            "num_output_tokens": len(self.token_ids),
            "sequence_index": self.index,
        }
        if self.log_probs is not None:
            values |= {"output_log_probs": self.log_probs, "cum_log_probs": self.cum_log_prob}
        if self.final:
            summary = self.result()
            values |= {
                "finish_reason": summary.finish_reason,
                "acceptance_rate": summary.acceptance_rate,
                "total_draft_tokens": summary.drafted,
                "total_accepted_draft_tokens": summary.accepted,
                "receipt": summary.receipt,
                **(summary.perf_metrics or {}),
            }
        # A stream sends the receipt's lists in parts.
        lists = dict(self.entries)
        if self.events is not None:
            lists["events"] = [each._asdict() for each in joined(self.events)]
        if lists:
            values["receipt"] = values.get("receipt", {}) | lists
        return values

    def absorb(self, later: Self) -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if self.log_probs is not None and later.log_probs is not None:
            self.log_probs += later.log_probs
        if self.events is not None and later.events is not None:
            self.events += later.events
        for name, entries in later.entries.items():
            self.entries.setdefault(name, []).extend(entries)
        self.cum_log_prob = later.cum_log_prob
        self.summary, self.error = later.summary, later.error
