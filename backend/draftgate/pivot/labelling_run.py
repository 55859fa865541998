"""A labelling run: which prompts it takes, where it resumes, and when it stops."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from draftgate.base.progress import Report
from draftgate.engine.core import Engine
from draftgate.engine.thread import EngineThread
from draftgate.evaluation.judge import Judge
from draftgate.evaluation.tasks.task import Example, Task
from draftgate.pivot.labeller import Labeller
from draftgate.pivot.labels import LabelMethod, Walk, resumed_walks


@dataclass(frozen=True)
class LabelBudget:
    labels: int | None = None  # counts this shard's labels, including those of earlier runs
    seconds: float | None = None


@dataclass
class LabelCounts:
    prompts: int
    finished: int = 0
    labels: int = 0
    pivots: int = 0
    too_long: int = 0


class _BudgetSpent(Exception):
    pass


class LabellingRun:
    """Create the run before loading the models, so that a wrong folder is refused at once."""

    def __init__(
        self, task: Task, method: LabelMethod, folder: Path, shard: tuple[int, int]
    ) -> None:
        self._task, self._method, self._folder = task, method, folder
        index, shards = shard
        unique = {example.key: example for example in task.examples}
        self._pending = dict(list(unique.items())[index - 1 :: shards])
        self._begun: dict[str, Walk] = {}
        self.totals = LabelCounts(len(self._pending))
        for walk in resumed_walks(folder, method):
            if walk.prompt_key not in self._pending:
                continue
            self.totals.labels += len(walk.labels)
            self.totals.pivots += sum(label.pivot for label in walk.labels)
            if walk.finished:
                self.totals.finished += 1
                del self._pending[walk.prompt_key]
            else:
                self._begun[walk.prompt_key] = walk

    def is_done(self, budget: LabelBudget) -> bool:
        enough = budget.labels is not None and self.totals.labels >= budget.labels
        return enough or self.totals.finished == self.totals.prompts

    def run(
        self,
        engine: Engine,
        encode: Callable[[Example], list[int]],
        judge: Judge | None,
        walkers: int,
        budget: LabelBudget,
        report: Report,
    ) -> None:
        """Label until the prompts or the budget run out, with `walkers` prompts in flight."""
        examples = iter(self._pending.values())
        began = time.monotonic()

        def show() -> None:
            totals = self.totals
            if budget.labels:
                report("Labels", totals.labels, budget.labels)
            if budget.seconds:
                report("Seconds", int(time.monotonic() - began), int(budget.seconds))
            report("Prompts", totals.finished, totals.prompts)

        def save(walk: Walk, new_labels: int) -> None:
            if self.is_done(budget):
                raise _BudgetSpent
            walk.save(self._folder)
            self.totals.labels += new_labels
            self.totals.pivots += new_labels and walk.labels[-1].pivot
            self.totals.finished += walk.finished
            show()

        async def walk_prompts(labeller: Labeller) -> None:
            for example in examples:
                prompt = encode(example)
                if len(prompt) >= engine.admission.context:
                    self.totals.too_long += 1
                    continue
                walk = self._begun.pop(example.key, None) or Walk(self._method, example.key)
                while not walk.finished:
                    known = len(walk.labels)
                    await labeller.advance(walk, example, prompt)
                    save(walk, len(walk.labels) - known)

        async def run_all() -> None:
            labeller = Labeller(EngineThread(engine), self._task.score, judge)
            tasks = [asyncio.create_task(walk_prompts(labeller)) for _ in range(walkers)]
            try:
                with contextlib.suppress(_BudgetSpent, TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*tasks), budget.seconds)
            finally:
                # Cancel the walks before the engine, so that no truncated rollout is scored.
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                labeller.worker.close()

        show()
        asyncio.run(run_all())
