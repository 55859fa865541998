"""Scores the target, the draft, lossless verification and PAD on a task, as in docs/pad.md.

Answers are appended to --out as they finish, and a second run takes up where the first stopped.
Times mean something only with --max-batch-size 1 on an idle machine.
"""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from scipy.stats import binomtest

from draftgate.cli.common import progress, with_option_groups
from draftgate.engine.core import Engine
from draftgate.engine.update import Update
from draftgate.evaluation.task import Task
from draftgate.evaluation.tasks import load_task
from draftgate.loading import load_engine
from draftgate.model.pairing import open_pair
from draftgate.options import Limits, ModelOptions
from draftgate.prompts import PromptEncoder

Row = dict[str, Any]


def settings_of(name: str) -> Row:
    """target, draft, lossless, or pad:SIGMA:L."""
    if name.startswith("pad:"):
        _, sigma, strict_tokens = name.split(":")
        return {"verifier": "pad", "sigma": sigma, "strict_tokens": strict_tokens}
    return {"target": {"num_draft_tokens": 0}, "draft": {"num_draft_tokens": 0}, "lossless": {}}[
        name
    ]


@with_option_groups
def main(
    models: ModelOptions,
    task: Annotated[str, typer.Option()],
    out: Annotated[Path, typer.Option()],
    setting: Annotated[list[str], typer.Option(help=settings_of.__doc__)],
    data: Path | None = None,
    questions: int = 80,
    max_tokens: int = 256,
) -> None:
    loaded = load_task(task, data)
    draft, target = open_pair(models)
    encoder = PromptEncoder(target.tokenizer, 1 << 20)
    prompts = [
        encoder.encode_question(each.question, each.system) for each in loaded.examples[:questions]
    ]
    limits = Limits(min_strict_tokens=0, max_request_seconds=86_400)
    done = {(row["setting"], row["index"]) for row in read(out)}
    engines: dict[bool, Engine] = {}
    size = len(prompts) if models.max_batch_size > 1 else 1
    with progress() as report:
        # Timed alone, the settings take turns on each prompt, so that a slow spell hits them all.
        for first in range(0, len(prompts), size):
            for name in setting:
                todo = {n: prompts[n] for n in range(first, first + size) if (name, n) not in done}
                alone = name == "draft"
                if todo and alone not in engines:
                    options = models.model_copy(update={"pivot_head": None}) if alone else models
                    engines[alone] = load_engine(
                        draft, draft if alone else target, options, limits, report
                    )
                if todo:
                    run(engines[alone], loaded, name, todo, max_tokens, out)
                report(name, first + size, len(prompts))
    summarise([row for row in read(out) if row["index"] < questions], setting)


def run(
    engine: Engine, task: Task, name: str, prompts: dict[int, list[int]], max_tokens: int, out: Path
) -> None:
    began = time.perf_counter()

    def record(index: int, update: Update) -> None:
        summary = update.result()
        row = {
            "setting": name,
            "index": index,
            "score": task.score(task.examples[index], update.text),
            "tokens": len(update.token_ids),
            "rounds": summary.receipt["rounds"],
            "drafted": summary.drafted,
            "accepted": summary.accepted,
            "seconds": time.perf_counter() - began,
            "text": update.text,
        }
        with out.open("a") as file:
            print(json.dumps(row), file=file)

    for index, prompt in prompts.items():
        settings = settings_of(name) | {"max_tokens": max_tokens}
        engine.submit(prompt, settings, lambda update, index=index: record(index, update))
    while engine.busy:
        engine.step()


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def summarise(rows: list[Row], names: list[str]) -> None:
    print("| Setting | Score | 95% interval | Acceptance | Tokens a round | Tokens | Seconds |")
    for name in names:
        own = [row for row in rows if row["setting"] == name]
        total = {
            key: sum(row[key] for row in own) for key in own[0] if key not in ("setting", "text")
        }
        interval = binomtest(round(total["score"]), len(own)).proportion_ci(method="wilson")
        print(
            f"| {name} | {total['score']:.0f} of {len(own)} | {interval.low:.0%} to {interval.high:.0%} "
            f"| {total['accepted'] / max(total['drafted'], 1):.0%} "
            f"| {total['tokens'] / total['rounds']:.2f} | {total['tokens']} | {total['seconds']:.1f} |"
        )


if __name__ == "__main__":
    typer.run(main)
