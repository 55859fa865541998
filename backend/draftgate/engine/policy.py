"""The operator's policy file: what requests get by default, and what they may ask for."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from draftgate.base.errors import RequestError, SetupError, quoted
from draftgate.base.options import MAX_STRICT_TOKENS, Limits
from draftgate.base.schema import Schema, choices, unknown_name
from draftgate.engine.settings import STEERING, Settings, StrictCount, parse_settings, rule_named
from draftgate.verify.rule import Rule
from draftgate.verify.rules import RULES

BOUNDED_AS_SENT = {
    *("top_k", "min_p", "min_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
BOUNDED_IF_SENT = {
    *("logit_bias", "guided_decoding_guide_type", "num_return_sequences", "top_logprobs")
}
BOUNDABLE = (
    *(
        "temperature",
        "top_p",
        "num_draft_tokens",
        "max_tokens",
        "strict_tokens",
        "schedule",
        "gamma",
    ),
    *sorted(BOUNDED_AS_SENT | BOUNDED_IF_SENT),
)
_VARIABLES = "chat_template_kwargs"  # a default for the prompt, which the engine never sees
_PER_REQUEST = ("id", "preset", "stream", "num_return_sequences")


class Range(Schema):
    min: float | None = None
    max: float | None = None


Bound = Range | tuple[str, ...]  # a number's range, or the named values that are allowed


class Policy(Schema):
    version: Literal[1] = 1
    min_strict_tokens: int | None = Field(None, ge=0, le=MAX_STRICT_TOKENS)
    verifiers: tuple[str, ...] = tuple(RULES)
    rearm_on: tuple[str, ...] = ()
    strict_count: StrictCount = "tokens"
    strict_tool_calls: bool = True
    forbidden: tuple[str, ...] = ()  # settings that a request may not change
    seed_salt: str = Field("", repr=False)
    defaults: dict[str, Any] = Field(default_factory=dict)
    presets: dict[str, dict[str, Any]] = Field(default_factory=dict)
    bounds: dict[str, Any] = Field(
        default_factory=dict
    )  # once read: Bound by `name` or `verifier.name`

    @classmethod
    def of(cls, limits: Limits) -> Self:
        return cls.read(limits.policy) if limits.policy else cls()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = tomllib.loads(path.read_text("utf-8-sig"))
            if content.get("version", 1) != 1:
                raise RequestError(
                    "version", f"this draftgate reads version 1, not {quoted(content['version'])}"
                )
            return cls.parse(content)._tidied()
        except (OSError, ValueError, RequestError) as error:
            raise SetupError(f"the policy {path}: {error}") from error

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With these defaults under its own."""
        return self.model_copy(update={"defaults": {**defaults, **self.defaults}})

    def layered(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults, then the preset, then the request's own settings."""
        asked = dict(asked)
        layers = [asked]
        if "preset" in asked:
            name = str(asked.pop("preset")).strip().lower()
            if name not in self.presets:
                known = (
                    f"must be one of {', '.join(self.presets)}"
                    if self.presets
                    else "this server has none"
                )
                raise RequestError("preset", f"{known}; got {quoted(name)}")
            layers.insert(0, self.presets[name])
        values = dict(self.defaults)
        for layer in layers:
            # A setting goes with the choice that it was made for: fsd's threshold is not fly's.
            before = _rule_of(values)
            if _rule_of(values | layer) is not before:
                values = {
                    key: value for key, value in values.items() if key not in before.model_fields
                }
            if str(layer.get("schedule", "power")).strip().lower() != "power":
                values.pop("gamma", None)
            values |= layer
        values.pop(_VARIABLES, None)
        return values

    def template_variables(self, preset: Any) -> dict[str, Any]:
        """For a chat that does not set them itself."""
        own = self.presets.get(str(preset).strip().lower(), {}) if preset is not None else {}
        return self.defaults.get(_VARIABLES, {}) | own.get(_VARIABLES, {})

    def check(self, rule: Rule, applied: Mapping[str, Any]) -> None:
        """`applied` has the `BOUNDABLE` settings that are in force, asked for or not."""
        if rule.name not in self.verifiers:
            raise RequestError(
                "verifier", f"must be one of {', '.join(self.verifiers)} on this server"
            )
        for key, value in [
            *applied.items(),
            *((f"{rule.name}.{name}", value) for name, value in rule),
        ]:
            for each in value.values() if isinstance(value, dict) else [value]:
                if allowed := _violated(self.bounds.get(key, Range()), each):
                    raise RequestError(
                        key.rpartition(".")[2], f"must be {allowed} on this server; it is {each}"
                    )

    def check_forbidden(self, asked: Mapping[str, Any], settings: Settings) -> None:
        """A request may repeat what it would have had anyway, as many clients do."""
        if named := [name for name in self.forbidden if name in asked]:
            preset = {"preset": asked["preset"]} if "preset" in asked else {}
            _, usual = parse_settings(self.layered(preset))
            for name in named:
                if getattr(settings, name) != getattr(usual, name):
                    raise RequestError(name, "cannot be set on this server")

    def range_of(self, name: str) -> Range:
        return self.bounds.get(name, Range())

    def _tidied(self) -> Self:
        if not all(self.rearm_on):
            raise RequestError("rearm_on", "a marker must not be empty")
        for place, settings in [
            ("defaults", self.defaults),
            *((f"presets.{name}", each) for name, each in self.presets.items()),
        ]:
            if found := [key for key in _PER_REQUEST if key in settings]:
                raise RequestError(f"{place}.{found[0]}", "can only be set by a request")
            if not isinstance(settings.get(_VARIABLES, {}), dict):
                raise RequestError(f"{place}.{_VARIABLES}", "must be a table")
        names = [name.strip().lower() for name in self.forbidden]
        forbidden = [
            each for name in names for each in (STEERING if name == "steering" else [name])
        ]
        for name in forbidden:
            if name not in Settings.model_fields:
                raise RequestError("forbidden", str(unknown_name(name, Settings.model_fields)))
        try:
            verifiers = tuple(rule_named(name).name for name in self.verifiers)
        except RequestError as error:
            raise RequestError("verifiers", error.problem) from None
        presets = {name.lower(): settings for name, settings in self.presets.items()}
        if len(presets) < len(self.presets):
            raise RequestError("presets", "two names differ only in letter case")
        return self.model_copy(
            update={
                "verifiers": verifiers,
                "presets": presets,
                "forbidden": tuple(forbidden),
                "bounds": self._flat_bounds(),
            }
        )

    def _flat_bounds(self) -> dict[str, Bound]:
        fields = {name: Settings.model_fields[name] for name in BOUNDABLE}
        fields |= {
            f"{rule.name}.{name}": field
            for rule in RULES.values()
            for name, field in rule.model_fields.items()
        }
        written: dict[str, Any] = {}
        for key, entry in self.bounds.items():
            nested = key in RULES and isinstance(entry, dict)
            written |= (
                {f"{key}.{name}": each for name, each in entry.items()} if nested else {key: entry}
            )
        bounds: dict[str, Bound] = {}
        for key, entry in written.items():
            try:
                if key not in fields:
                    raise unknown_name(key, fields)
                bounds[key] = _bound(entry, choices(fields[key]))
            except RequestError as error:
                raise RequestError(
                    f"bounds.{key}", error.problem if key not in fields else str(error)
                ) from None
        return bounds


def _rule_of(values: Mapping[str, Any]) -> type[Rule]:
    return rule_named(values.get("verifier", "lossless"))


def _bound(entry: Any, names: tuple[str, ...]) -> Bound:
    if names:
        listed = tuple(str(each).lower() for each in entry) if isinstance(entry, list) else ()
        if not listed or not set(listed) <= set(names):
            raise RequestError("value", f"must be a list from {', '.join(names)}")
        return listed
    if not isinstance(entry, dict):
        raise RequestError("value", "must be a table such as { min = 0, max = 1 }")
    bound = Range.parse(entry)
    if bound.max is not None and bound.max < (bound.min or 0):
        raise RequestError("max", "must not be below min, or negative")
    return bound


def _violated(bound: Bound, value: Any) -> str | None:
    """What is allowed, if this value is not."""
    if isinstance(bound, tuple):
        return None if value in bound else f"one of {', '.join(bound)}"
    if bound.min is not None and value < bound.min:
        return f"at least {bound.min:g}"
    if bound.max is not None and value > bound.max:
        return f"at most {bound.max:g}"
    return None
