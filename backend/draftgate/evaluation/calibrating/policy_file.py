"""Writes a calibration's choice as a policy that allows nothing more lenient than was measured."""

from typing import Any

import tomlkit

from draftgate.admission.settings import rule_named
from draftgate.evaluation.calibrating.search import Calibration
from draftgate.evaluation.store import ResultsHeader


def policy_text(calibration: Calibration, heading: ResultsHeader, verdict: str = "") -> str:
    chosen, conditions = calibration.chosen, heading.conditions
    policy: dict[str, Any] = {"version": 1, "verifiers": ["lossless"]}
    defaults: dict[str, Any] = {"verifier": chosen.verifier}
    bounds: dict[str, Any] = {"num_draft_tokens": _between(0, conditions.num_draft_tokens)}
    if chosen.lossy:
        policy["verifiers"].append(chosen.verifier)
        policy["min_strict_tokens"] = chosen.strict_tokens
        policy["strict_count"] = chosen.strict_count
        policy["rearm_on"] = list(chosen.rearm_on)
        # Pin the default parameters too, or a client could loosen one that has no bound.
        parameters = rule_named(chosen.verifier).parse(dict(chosen.parameters)).model_dump()
        defaults |= parameters | {"strict_tokens": chosen.strict_tokens}
        defaults |= conditions.model_dump(include={"temperature", "top_k", "top_p"})
        bounds["temperature"] = _between(conditions.temperature, conditions.temperature)
        bounds[chosen.verifier] = {
            name: [value] if isinstance(value, str) else _between(value, value)
            for name, value in parameters.items()
        }
    if variables := conditions.chat_template_kwargs:
        # TOML has no null, and a chat template treats a null variable as unset.
        defaults["chat_template_kwargs"] = {k: v for k, v in variables.items() if v is not None}
    checks = calibration.confirmation.checks if calibration.confirmation else []
    comments = [
        f"Written by `draftgate calibrate`, for {heading.draft} drafting for {heading.target}.",
        *filter(None, [conditions.quantization_notice, verdict]),
        calibration.reason,
        *map(str, checks),
    ]
    opening = "".join(f"# {ascii(line)[1:-1]}\n".replace("\\'", "'") for line in comments)
    return opening + "\n" + tomlkit.dumps(policy | {"defaults": defaults, "bounds": bounds})


def _between(low: float, high: float) -> Any:
    table = tomlkit.inline_table()
    table.update({"min": low, "max": high})
    return table
