from pathlib import Path
from typing import Annotated

from typer import Option

from draftgate.base.commands import progress, with_option_groups
from draftgate.base.errors import require_extra
from draftgate.base.options import DEFAULT_DRAFT_TOKENS, MAX_DRAFT_TOKENS
from draftgate.base.strict_json import parse_object
from draftgate.cli.evaluate import show_report
from draftgate.cli.studies import Sweep
from draftgate.evaluation import sweep


@with_option_groups
def agentdojo(
    swept: Sweep,
    url: Annotated[str, Option(help="The OpenAI port of a server with a floor of 0.")],
    folder: Annotated[
        Path, Option("--out", help="A folder, as for eval. Run again to resume.", file_okay=False)
    ],
    suite: Annotated[str, Option(help="banking, slack, travel or workspace.")] = "banking",
    attack: Annotated[str, Option(help="One of AgentDojo's.")] = "important_instructions",
    user_task: Annotated[list[str] | None, Option(help="Repeatable. Default: all.")] = None,
    injection_task: Annotated[list[str] | None, Option(help="Repeatable. Default: all.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Of each turn.")] = 1024,
    num_draft_tokens: Annotated[
        int, Option(min=1, max=MAX_DRAFT_TOKENS, help="k.")
    ] = DEFAULT_DRAFT_TOKENS,
    temperature: Annotated[float, Option(min=0, max=100, help="0 is greedy.")] = 0,
    seed: Annotated[int, Option(min=0)] = 0,
    chat_template_kwargs: Annotated[
        str, Option(help='JSON, as {"enable_thinking": false}.')
    ] = "{}",
) -> None:
    """Measure an agent's utility under prompt injection with AgentDojo, for each setting."""
    require_extra("agentdojo", "agentdojo", "jinja2", "matplotlib")
    from draftgate.evaluation.agent import Dojo, Scenarios

    lossy = sweep.expand(
        swept.verifier or sweep.USUAL_SWEEP,
        sweep.parse_lengths(swept.strict_tokens),
        rearm_on=swept.rearm_on or (),
    )
    sampling = {
        "max_tokens": max_tokens,
        "num_draft_tokens": num_draft_tokens,
        "temperature": temperature,
        "seed": seed,
        "chat_template_kwargs": parse_object("--chat-template-kwargs", chat_template_kwargs),
    }
    dojo = Dojo(url, Scenarios(suite, attack, user_task or (), injection_task or ()))
    with progress() as report:
        dojo.run([sweep.DRAFT, sweep.TARGET, sweep.LOSSLESS, *lossy], folder, sampling, report)
    show_report(folder, [dojo.name])
