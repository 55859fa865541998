"""Times several cases on the same prompts. They take turns, so that a slow spell hits them all."""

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
    """What one case has generated so far, and how long that took."""

    guide: dict[str, str] = field(default_factory=dict)  # the workload's grammar settings
    turns: list[Timing] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    steps: list[float] = field(default_factory=list)  # the seconds of each engine step
    receipts: list[dict[str, Any]] = field(default_factory=list)

    def add(self, outputs: dict[str, Any]) -> None:
        """Add one of our engine's answers, given as Triton's outputs by name."""
        self.ids.append(outputs["output_ids"])
        self.drafted += outputs["total_draft_tokens"]
        self.accepted += outputs["total_accepted_draft_tokens"]
        self.rounds += outputs["receipt"]["rounds"]
        self.receipts.append(outputs["receipt"])


Generate = Callable[[list[list[int]], int, Tally], None]  # (prompts, max_tokens, totals)


@dataclass(frozen=True)
class Contender:
    """One thing to time: our engine with some settings, transformers, or llama.cpp."""

    name: str
    generate: Generate
    exact: bool = True  # its ids should equal those of our target alone
    peer: str | None = None  # for llama.cpp, the name of its GGUF file
    speculates: bool = False


@dataclass(frozen=True)
class Race:
    workload: str
    prompts: list[list[int]]
    batch_size: int
    max_tokens: int
    guide: dict[str, str] = field(default_factory=dict)

    def run(self, contenders: list[Contender], on_gpu: bool, report: Report) -> list[Run]:
        """Time every case. Speedups are measured against the first case."""
        size, stage = self.batch_size, f"Generating {self.workload} at batch {self.batch_size}"
        batches = [self.prompts[at : at + size] for at in range(0, len(self.prompts), size)]
        total = len(batches) * len(contenders)
        report(stage, 0, total)
        for contender in contenders:
            if on_gpu:  # a shape is compiled on its first use, and captured on its second
                for _ in range(2):
                    contender.generate(batches[0], self.max_tokens, Tally(self.guide))
            else:
                endings = [prompt[-8:] for prompt in batches[0]]
                contender.generate(endings, _WARM_UP_TOKENS, Tally(self.guide))
        entries = [(contender, Tally(self.guide)) for contender in contenders]
        for turn, batch in enumerate(batches):
            for place, (contender, tally) in enumerate(entries, 1):
                began = time.perf_counter()
                contender.generate(batch, self.max_tokens, tally)
                seconds = time.perf_counter() - began
                tally.turns.append(Timing(sum(map(len, tally.ids[-len(batch) :])), seconds))
                report(stage, turn * len(entries) + place, total)

        # Sort from slowest to fastest, so that the dict keeps each GGUF file's fastest case.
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
    """Sum each drafter's drafted and accepted tokens by position, over the answers."""
    answers = [receipt["by_position"] for receipt in receipts]

    def summed(name: str, kind: str) -> list[int]:
        lists = (answer[name][kind] for answer in answers if name in answer)
        return list(map(sum, zip_longest(*lists, fillvalue=0)))

    return {
        name: Drafting(drafted=summed(name, "drafted"), accepted=summed(name, "accepted"))
        for name in sorted(set().union(*answers))
    }
