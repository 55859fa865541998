"""What a request may ask for, on any server."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from draftgate.base.errors import RequestError, nearest, quoted
from draftgate.base.options import MAX_DRAFT_TOKENS, MAX_STRICT_TOKENS
from draftgate.base.schema import Schema, unknown_name
from draftgate.verify.rule import Rule
from draftgate.verify.rules import RULES

MAX_PHRASES = 32
MAX_PHRASE_CHARACTERS = 256
StrictCount = Literal["tokens", "decisions"]
# Every setting with which a request can ban a token, or bias the choice between two.
STEERING = ("min_tokens", "end_id", "repetition_penalty", "presence_penalty", "frequency_penalty")
_RULE_PARAMETERS = {name: None for rule in RULES.values() for name in rule.model_fields}


class Settings(Schema):
    """Everything but the prompt and the verifier. None means that the server chooses."""

    max_tokens: int | None = Field(None, ge=1)
    fill_context: bool = False  # with no max_tokens, allow all the room that there is
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(0, ge=0, le=1)  # 0 is "not set", as TensorRT-LLM's clients send it
    repetition_penalty: float = Field(1, ge=0.001, le=100)
    presence_penalty: float = Field(0, ge=-100, le=100)
    frequency_penalty: float = Field(0, ge=-100, le=100)
    seed: int | None = Field(None, ge=0, lt=2**64)
    stop_words: tuple[str, ...] = ()
    end_id: int | None = Field(None, ge=-1)
    ignore_eos: bool = False

    num_draft_tokens: int | None = Field(None, ge=0, le=MAX_DRAFT_TOKENS)
    drafter: str | None = None
    schedule: Literal["step", "linear", "power"] = "step"
    strict_tokens: int | None = Field(None, ge=0, le=MAX_STRICT_TOKENS)
    gamma: float | None = Field(None, gt=0, le=100)
    rearm_on: tuple[str, ...] = ()
    strict_count: StrictCount | None = None
    has_tools: bool = False  # the `tools` input sets it too

    id: str = ""
    cache_salt: str = ""
    timeout_s: float | None = Field(None, gt=0)
    stream: bool = False
    exclude_input_in_output: bool = True
    return_log_probs: bool = False
    return_events: bool = False
    return_token_origins: bool = False
    return_perf_metrics: bool = False

    @field_validator("rearm_on", mode="before")
    @classmethod
    def _decode_list(cls, value: Any) -> Any:
        """A request parameter is a scalar, so a list comes as JSON. `[INST]` is still a marker."""
        if not isinstance(value, str):
            return value
        if value.replace(" ", "").startswith(('["', "[]")):
            try:
                return json.loads(value)
            except (ValueError, RecursionError):
                raise ValueError("looks like a JSON list of markers, but is not valid") from None
        return [value]

    @field_validator("stop_words", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("stop_words", "rearm_on")
    @classmethod
    def _bounded(cls, phrases: tuple[str, ...]) -> tuple[str, ...]:
        if len(phrases) > MAX_PHRASES or any(len(one) > MAX_PHRASE_CHARACTERS for one in phrases):
            raise ValueError(
                f"takes at most {MAX_PHRASES} of at most {MAX_PHRASE_CHARACTERS} characters each"
            )
        # TensorRT-LLM's clients send [""] for none.
        return tuple(filter(None, phrases))


def rule_named(name: Any) -> type[Rule]:
    rule = RULES.get(str(name).strip().lower())
    if rule is None:
        raise RequestError(
            "verifier",
            f"must be one of {', '.join(RULES)}; got {quoted(name)}, "
            f"and the nearest is {nearest(str(name), RULES)!r}",
        )
    return rule


def parse_settings(values: Mapping[str, Any]) -> tuple[Rule, Settings]:
    general = dict(values)
    rule = rule_named(general.pop("verifier", "lossless"))
    own = {key: general.pop(key) for key in rule.model_fields if key in general}
    for key in general:
        if key in _RULE_PARAMETERS:
            owners = [other.name for other in RULES.values() if key in other.model_fields]
            raise RequestError(
                key,
                f"belongs to verifier {' or '.join(owners)}; "
                f"{rule.name} takes {', '.join(rule.model_fields) or 'no parameters'}",
            )
        if key not in Settings.model_fields:
            raise unknown_name(
                key, {"verifier": None, "preset": None, **Settings.model_fields, **_RULE_PARAMETERS}
            )
    return rule.parse(own), Settings.parse(general)
