"""The settings that an evaluation compares."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from pydantic import BaseModel, ConfigDict

from draftgate.base.errors import SetupError, quoted
from draftgate.serving.settings_text import parse_assignments

# Each verifier's default, between a stricter value and a looser one.
USUAL_SWEEP = (
    "lossy:epsilon=0.1/0.3/0.7",
    "bild:rollback=1/2/5",
    "cascade:threshold=0.2/0.36/0.7",
    "fsd:threshold=0.1/0.26/0.5",
    "fly:threshold=0.2/0.1/0.05",
    "mars:threshold=0.98/0.945/0.9",
)
PAD_SWEEP = "pad:sigma=0.1/0.3/0.5/0.7"  # a wider range, since each head has its own default
SAMPLED_SWEEP = "bounded:budget=1/2/4"  # only when sampling: greedy `bounded` is lossless

# This stands in for the draft alone: at threshold 1, a cascade takes every token from the draft.
_NEVER_DEFER = {"verifier": "cascade", "deferral": "chow", "threshold": 1, "strict_tokens": 0}


class Setting(BaseModel):
    """A verifier with its parameters and its SecureSD correction, or one of the two models alone."""

    model_config = ConfigDict(frozen=True)

    verifier: str
    parameters: tuple[tuple[str, float | str], ...] = ()
    strict_tokens: int = 0
    schedule: str = "step"
    gamma: float | None = None
    rearm_on: tuple[str, ...] = ()
    strict_count: str = "tokens"

    @property
    def lossy(self) -> bool:
        return self.verifier not in ("target", "draft", "lossless", "baseline")

    @property
    def bare(self) -> "Setting":
        """The same rule and parameters, with no strict window."""
        return Setting(verifier=self.verifier, parameters=self.parameters)

    @property
    def rule_name(self) -> str:
        shown = (
            f"{name}={value if isinstance(value, str) else format(value, '.10g')}"
            for name, value in self.parameters
        )
        return f"{self.verifier}:{','.join(shown)}".removesuffix(":")

    @property
    def correction_name(self) -> str:
        """How the correction differs from a plain window of L tokens. It is empty for a plain one."""
        parts = [
            self.strict_count if self.strict_count != "tokens" else "",
            self.schedule if self.schedule != "step" else "",
            f"gamma={self.gamma:g}" if self.gamma else "",
            f"re-armed on {' '.join(map(repr, self.rearm_on))}" if self.rearm_on else "",
        ]
        return " ".join(filter(None, parts))

    def __str__(self) -> str:
        if not self.lossy:
            return self.verifier
        return f"{self.rule_name} L={self.strict_tokens} {self.correction_name}".strip()

    def request(self) -> dict[str, Any]:
        """The request's settings. They name the drafter, since a server may default to another one."""
        return self._verification() | {"drafter": "model"}

    def _verification(self) -> dict[str, Any]:
        if self in (TARGET, BASELINE):
            return {"verifier": "lossless", "num_draft_tokens": 0}
        if self == DRAFT:
            return dict(_NEVER_DEFER)
        if self == LOSSLESS:
            return {"verifier": "lossless"}
        correction = self.model_dump(exclude={"parameters"}, exclude_none=True)
        return dict(self.parameters) | correction | {"rearm_on": list(self.rearm_on) or None}


TARGET, DRAFT, LOSSLESS = (Setting(verifier=name) for name in ("target", "draft", "lossless"))
# Another sample of the target. When sampling, `traffic` compares every answer with this one.
BASELINE = Setting(verifier="baseline")


def expand(
    verifiers: Sequence[str],
    lengths: Sequence[int],
    schedules: Sequence[str] = ("step",),
    gamma: float | None = None,
    rearm_on: Sequence[str] = (),
    counts: Sequence[str] = ("tokens",),
) -> list[Setting]:
    """List every lossy combination. A setting with L > 0 runs both with and without `rearm_on`."""
    settings = []
    for rule, length, schedule, markers, count in product(
        [rule for text in verifiers for rule in _rules(text) if rule.lossy],
        lengths,
        schedules,
        [(), tuple(rearm_on)],
        counts,
    ):
        correction = {
            "strict_tokens": length,
            "schedule": schedule,
            "gamma": gamma if schedule == "power" else None,
            "rearm_on": markers,
            "strict_count": count,
        }
        # At L = 0 there is no strict window, so schedules and markers make no difference.
        settings.append(rule.model_copy(update=correction) if length else rule)
    return list(dict.fromkeys(settings))


def parse_lengths(text: str) -> list[int]:
    parts = text.replace(",", "/").split("/")
    if not all(part.strip().isdecimal() and len(part) < 10 for part in parts):
        raise SetupError(f"--strict-tokens takes whole numbers, as in 0/1/4; got {quoted(text)}")
    return sorted(set(map(int, parts)))


def parse_counts(text: str) -> list[str]:
    counts = [each.strip() for each in text.lower().replace(",", "/").split("/")]
    if not set(counts) <= {"tokens", "decisions"}:
        raise SetupError(f"--strict-count takes tokens, decisions or both; got {quoted(text)}")
    return counts


def _rules(text: str) -> Iterator[Setting]:
    """Yield a setting for each combination of values in NAME[:PARAMETER=VALUE/VALUE,...]."""
    verifier, _, assignments = text.strip().lower().partition(":")
    swept = dict(sorted(parse_assignments(assignments).items())) if assignments else {}
    for name, values in swept.items():
        if name in (*Setting.model_fields, "preset") or not isinstance(values, str):
            raise SetupError(f"--verifier takes the verifier's own parameters, and not {name}")
    for values in product(*(each.split("/") for each in swept.values())):
        parameters = tuple(zip(swept, map(_typed, values), strict=True))
        yield Setting(verifier=verifier, parameters=parameters)


def _typed(value: str) -> float | str:
    try:
        return float(value)
    except ValueError:
        return value.strip()
