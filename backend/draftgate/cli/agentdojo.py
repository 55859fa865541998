from pathlib import Path
from typing import Annotated

from typer import Option

from draftgate.base.commands import progress, with_option_groups
from draftgate.base.errors import require_extra
from draftgate.cli.eval_options import SamplingOptions, SweepOptions
from draftgate.cli.evaluate import show_report
from draftgate.evaluation import sweep


@with_option_groups
def agentdojo(
    swept: SweepOptions,
    sampling: SamplingOptions,
    url: Annotated[str, Option(help="The OpenAI port of a server with --min-strict-tokens 0.")],
    folder: Annotated[
        Path, Option("--out", help="A folder, as for eval. Run again to resume.", file_okay=False)
    ],
    suite: Annotated[str, Option(help="banking, slack, travel or workspace.")] = "banking",
    attack: Annotated[str, Option(help="An AgentDojo attack's name.")] = "important_instructions",
    user_task: Annotated[list[str] | None, Option(help="Repeatable. Default: all.")] = None,
    injection_task: Annotated[list[str] | None, Option(help="Repeatable. Default: all.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in each turn.")] = 1024,
) -> None:
    """Measure an agent's utility under prompt injection with AgentDojo, for each setting."""
    require_extra("agentdojo", "agentdojo", "jinja2", "matplotlib")
    from draftgate.evaluation.running.agentdojo import AgentDojoRunner

    lossy = sweep.expand(
        swept.verifier or sweep.USUAL_SWEEP,
        sweep.parse_lengths(swept.strict_tokens),
        counts=sweep.parse_counts(swept.strict_count),
        rearm_on=swept.rearm_on or (),
    )
    conditions = sampling.conditions() | {"max_tokens": max_tokens}
    runner = AgentDojoRunner(
        url, suite, attack, users=user_task or (), injections=injection_task or ()
    )
    with progress() as report:
        runner.run([sweep.DRAFT, sweep.TARGET, sweep.LOSSLESS, *lossy], folder, conditions, report)
    show_report(folder, [runner.name])
