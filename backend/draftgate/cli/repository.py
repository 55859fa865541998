from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from draftgate.base.commands import out, printable, with_option_groups
from draftgate.base.options import Deployment, Limits, ModelOptions
from draftgate.serving.repository import write_repository


@with_option_groups
def repository(
    folder: Annotated[Path, Argument(metavar="DIR", file_okay=False)],
    models: ModelOptions,
    limits: Limits,
    deployment: Deployment,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write a configured model repository for your own Triton."""
    write_repository(folder, models.anchored(), limits.anchored(), deployment, force)
    out.print(
        printable(f"Wrote ensemble, preprocess and speculator to {folder}.\n")
        + "Install draftgate[engine] in Triton's Python, and keep its model-control API off.",
        soft_wrap=True,
    )
