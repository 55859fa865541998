from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Option

from draftgate.base.commands import out, printable, with_option_groups
from draftgate.base.errors import SetupError, require_engine, require_extra
from draftgate.base.files import replacing
from draftgate.base.options import ModelOptions
from draftgate.cli.studies import TASK_HELP, Run, Sweep, open_studies
from draftgate.evaluation import calibration
from draftgate.evaluation.sweep import TARGET


@with_option_groups
def calibrate(
    swept: Sweep,
    run: Run,
    models: ModelOptions,
    security: Annotated[list[str], Option(help=f"A security task: {TASK_HELP}")],
    utility: Annotated[list[str], Option(help="A utility task, in the same form.")],
    folder: Annotated[
        Path, Option("--out", help="A folder for the answers; eval's can be used.", file_okay=False)
    ],
    security_loss: Annotated[
        float, Option(min=0, max=1, help="How far a security score may fall below the target's.")
    ] = 0.05,
    utility_loss: Annotated[float, Option(min=0, max=1, help="The same for utility.")] = 0.1,
    policy: Annotated[
        Path | None,
        Option(help="The file to write. Default: policy.toml in --out.", dir_okay=False),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace that file if it exists.")] = False,
) -> None:
    """Find the fastest setting within the tolerated losses, and write it as a policy for serve."""
    require_engine()
    require_extra("eval", "tomlkit")
    from draftgate.evaluation.policy_file import policy_text

    path = policy or folder / "policy.toml"
    if path.exists() and not force:
        raise SetupError(f"{path} exists; pass --force to replace it")
    tolerances = [security_loss] * len(security) + [utility_loss] * len(utility)
    with open_studies([*security, *utility], folder, models, swept, run) as (_, studies, lossy):
        found = calibration.calibrate(list(map(calibration.Goal, studies, tolerances)), lossy)
    with replacing(path) as partial:
        partial.write_text(policy_text(found, studies[0].ledger.heading), "utf-8")

    _show_search(found.search)
    for check in found.confirmation.checks if found.confirmation else []:
        out.print(printable(f"Confirming on {check}"), soft_wrap=True)
    out.print(printable(f"\n{found.reason}"), soft_wrap=True)
    if any(one.synthetic for each in studies for one in each.ledger.answers[TARGET].values()):
        out.print("Synthetic acceptance: the models have random weights.")
    out.print(printable(f"Wrote {found.chosen}: draftgate serve --policy {path}"), soft_wrap=True)


def _show_search(trials: list[calibration.Trial]) -> None:
    title = "The search: tokens a round over lossless's, and each loss's upper bound"
    table = Table("Setting", "Speed", title=title, box=None, pad_edge=False)
    for check in trials[0].checks if trials else []:
        table.add_column(printable(f"{check.task}\n{check.measure}"), justify="right")
    table.add_column("Holds")
    for trial in trials:
        bounds = (f"{check.bound:.3f}" for check in trial.checks)
        verdict = "yes" if trial.holds else "no"
        table.add_row(printable(str(trial.setting)), f"{trial.speed:.2f}", *bounds, verdict)
    out.print(table, "")
