from pathlib import Path
from typing import Annotated

from rich.box import SIMPLE_HEAD
from rich.table import Table
from typer import Option

from draftgate.bench.results import Results
from draftgate.cli.common import out, printable, progress, with_option_groups
from draftgate.datafiles import SAMPLE_PROMPTS, read_prompts
from draftgate.errors import require_engine
from draftgate.options import DEFAULT_DRAFT_TOKENS, MAX_DRAFT_TOKENS, ModelOptions


@with_option_groups
def bench(
    models: ModelOptions,
    batch_size: Annotated[
        list[int] | None, Option(min=1, max=1024, help="Repeat it to time several. Default: 1.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="JSON Lines, CSV or text. Default: a built-in set.")
    ] = None,
    batches: Annotated[int, Option(min=1, help="Batches of prompts at each size.")] = 4,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
    num_draft_tokens: Annotated[
        int, Option(min=1, max=MAX_DRAFT_TOKENS, help="k.")
    ] = DEFAULT_DRAFT_TOKENS,
    context: Annotated[int, Option(min=1, help="Cached tokens a row, when timing steps.")] = 300,
    agreement: Annotated[
        list[float] | None,
        Option(
            min=0,
            max=1,
            help="With random weights, the chance that a slot accepts. Repeatable. Default: 0.8.",
        ),
    ] = None,
    transformers: Annotated[
        bool, Option("--transformers", help="At batch 1, also time transformers' generate.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Also split a round of mixed verifiers into its parts.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Time the engine: step and round costs, speedup, and distance from the bandwidth floor."""
    texts = read_prompts(prompts) if prompts else SAMPLE_PROMPTS
    require_engine()
    from draftgate.bench.suite import Workload, run_bench

    workload = Workload(
        batch_size or [1],
        texts,
        batches,
        max_tokens,
        num_draft_tokens,
        context,
        agreement or [0.8],
        transformers,
        profile,
    )
    with progress() as report:
        results = run_bench(models, workload, report)
    if as_json:
        print(results.model_dump_json(indent=2))
    else:
        _show(results)


def _show(results: Results) -> None:
    out.print(
        printable(
            f"{results.draft} drafting for {results.target}, k = {results.num_draft_tokens}\n"
        )
        + f"{results.hardware}; {results.runtime}, {results.dtype}; "
        f"copy bandwidth {results.bandwidth_gb_per_s:.0f} GB/s"
    )
    steps = Table(
        f"At {results.context} tokens", "Batch", "ms", "Floor, ms", "Over floor", box=SIMPLE_HEAD
    )
    for step in results.steps:
        cost, floor = step.milliseconds, step.floor_milliseconds
        steps.add_row(
            step.name, str(step.batch_size), f"{cost:.2f}", f"{floor:.2f}", f"{cost / floor:.2f}"
        )
    runs = Table(
        "With prefill",
        "Batch",
        "Tokens\na second",
        "Speedup",
        "Round,\nms",
        "Tokens\na round",
        "Accept-\nance",
        "Same\nids",
        box=SIMPLE_HEAD,
        padding=0,
    )
    for run in results.runs:
        runs.add_row(
            run.name,
            str(run.batch_size),
            f"{run.tokens / run.seconds:.2f}",
            f"{run.speedup:.2f}",
            _maybe(run.round_milliseconds, ".2f"),
            _maybe(run.tokens_per_round, ".2f"),
            _maybe(run.acceptance_rate, ".0%"),
            {True: "yes", False: "no", None: ""}[run.same_ids],
        )
    out.print(steps, runs)
    for each in results.profiles:
        out.print(
            f"A mixed, sampled round at batch {each.batch_size} takes {each.round_milliseconds:.2f} "
            f"ms: {each.verification_share:.1%} in verification and sampling, and "
            f"{each.host_share:.1%} on the host. SecureSD adds {each.correction_cost:+.1%}."
        )
    if results.synthetic_acceptance:
        out.print("Synthetic acceptance: the weights are random, and --agreement sets the rate.")


def _maybe(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
