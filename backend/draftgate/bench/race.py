"""Times contenders on the same prompts, in turns, so that a slow spell of the machine hits them all."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from draftgate.base.intervals import Timing, rate, speedup_interval
from draftgate.base.progress import Report
from draftgate.bench.results import Drafting, Ratio, Run

_WARM_UP_TOKENS = 4


@dataclass
class Tally:
    """One contender's totals."""

    guide: dict[str, str] = field(default_factory=dict)  # the workload's, for every request
    turns: list[Timing] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    steps: list[float] = field(default_factory=list)  # seconds
    receipts: list[dict[str, Any]] = field(default_factory=list)

    def add(self, outputs: dict[str, Any]) -> None:
        """One of our own answers, under the names of the Triton outputs."""
        self.ids.append(outputs["output_ids"])
        self.drafted += outputs["total_draft_tokens"]
        self.accepted += outputs["total_accepted_draft_tokens"]
        self.rounds += outputs["receipt"]["rounds"]
        self.receipts.append(outputs["receipt"])


Generate = Callable[[list[list[int]], int, Tally], None]  # (prompts, max_tokens, totals)


@dataclass(frozen=True)
class Contender:
    name: str
    generate: Generate
    exact: bool = True  # its ids ought to be those of our target alone
    peer: str | None = None  # its GGUF file's name, if it is llama.cpp
    speculates: bool = False


@dataclass(frozen=True)
class Race:
    workload: str
    prompts: list[list[int]]
    batch_size: int
    max_tokens: int
    guide: dict[str, str] = field(default_factory=dict)

    def run(self, contenders: list[Contender], on_gpu: bool, report: Report) -> list[Run]:
        """The first contender is the yardstick."""
        size, stage = self.batch_size, f"Generating {self.workload} at batch {self.batch_size}"
        batches = [self.prompts[at : at + size] for at in range(0, len(self.prompts), size)]
        total = len(batches) * len(contenders)
        report(stage, 0, total)
        for contender in contenders:
            if on_gpu:  # each shape compiles when first met, and is captured when next
                for _ in range(2):
                    contender.generate(batches[0], self.max_tokens, Tally(self.guide))
            else:
                contender.generate(
                    [one[-8:] for one in batches[0]], _WARM_UP_TOKENS, Tally(self.guide)
                )
        entries = [(contender, Tally(self.guide)) for contender in contenders]
        for turn, batch in enumerate(batches):
            for place, (contender, tally) in enumerate(entries, 1):
                began = time.perf_counter()
                contender.generate(batch, self.max_tokens, tally)
                seconds = time.perf_counter() - began
                tally.turns.append(Timing(sum(map(len, tally.ids[-len(batch) :])), seconds))
                report(stage, turn * len(entries) + place, total)

        # In rising order, so that each file's fastest setting is the one that stays.
        ranked = sorted(entries, key=lambda entry: rate(entry[1].turns))
        peers = {contender.peer: tally for contender, tally in ranked if contender.peer}
        return [self._result(*entry, entries[0][1], peers) for entry in entries]

    def _result(
        self, contender: Contender, tally: Tally, alone: Tally, peers: dict[str, Tally]
    ) -> Run:
        tokens, speedup = sum(map(len, tally.ids)), _ratio(tally, alone)
        masking = sum(each.get("mask_seconds", 0) for each in tally.receipts)
        return Run(
            name=contender.name,
            workload=self.workload,
            batch_size=self.batch_size,
            answers=len(tally.ids),
            tokens=tokens,
            seconds=sum(turn.seconds for turn in tally.turns),
            speedup=speedup.value,
            speedup_interval=None if tally is alone else speedup.interval,
            over_peers={} if contender.peer else {k: _ratio(tally, v) for k, v in peers.items()},
            same_ids=tally.ids == alone.ids if contender.exact and tally is not alone else None,
            acceptance_rate=tally.accepted / tally.drafted if tally.drafted else None,
            tokens_per_round=tokens / tally.rounds if tally.rounds else None,
            round_milliseconds=statistics.median(tally.steps) * 1e3 if tally.steps else None,
            mask_milliseconds=masking / tally.rounds * 1e3 if masking else None,
            drafters=_drafting(tally.receipts),
        )


def _ratio(ours: Tally, other: Tally) -> Ratio:
    value = rate(ours.turns) / rate(other.turns)
    return Ratio(value=value, interval=speedup_interval(ours.turns, other.turns))


def _drafting(receipts: list[dict[str, Any]]) -> dict[str, Drafting]:
    by_drafter: dict[str, list[dict[str, list[int]]]] = {}
    for receipt in receipts:
        for name, counts in receipt["by_position"].items():
            by_drafter.setdefault(name, []).append(counts)

    def summed(name: str, kind: str) -> list[int]:
        lists = (counts[kind] for counts in by_drafter[name])
        return list(map(sum, zip_longest(*lists, fillvalue=0)))

    return {
        name: Drafting(drafted=summed(name, "drafted"), accepted=summed(name, "accepted"))
        for name in sorted(by_drafter)
    }
