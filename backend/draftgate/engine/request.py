"""What a request may ask for, and the checks that admit it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from draftgate.errors import RequestError, nearest, quoted
from draftgate.options import (
    DEFAULT_DRAFT_TOKENS,
    DEFAULT_STRICT_TOKENS,
    MAX_DRAFT_TOKENS,
    MAX_STRICT_TOKENS,
    Limits,
)
from draftgate.schema import Schema, unknown_name
from draftgate.verify.rule import Rule
from draftgate.verify.rules import RULES

DEFAULT_MAX_TOKENS = 256
DEFAULT_GAMMA = 2.0
MAX_PHRASES = 32
MAX_PHRASE_CHARACTERS = 256
_RULE_PARAMETERS = {name: None for rule in RULES.values() for name in rule.model_fields}


class Settings(Schema):
    """Everything but the prompt and the verifier. None means that the server chooses."""

    max_tokens: int | None = Field(None, ge=1)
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
    schedule: Literal["step", "linear", "power"] = "step"
    strict_tokens: int | None = Field(None, ge=0, le=MAX_STRICT_TOKENS)
    gamma: float | None = Field(None, gt=0, le=100)
    rearm_on: tuple[str, ...] = ()

    id: str = ""
    cache_salt: str = ""
    timeout_s: float | None = Field(None, gt=0)
    stream: bool = False
    exclude_input_in_output: bool = True
    return_log_probs: bool = False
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


@dataclass(frozen=True)
class Terms:
    """What a server holds every request to."""

    limits: Limits
    context: int
    vocab_size: int
    has_pivot_head: bool
    adaptive: bool = False


@dataclass(frozen=True)
class Request:
    """An admitted request, with every choice that was left to the server made."""

    prompt: list[int]
    rule: Rule
    settings: Settings
    max_tokens: int
    k: int
    adaptive: bool  # the engine chooses k anew for each round
    temperature: float
    strict_tokens: int
    gamma: float
    timeout_s: float

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.settings.top_k == 1

    @property
    def top_p(self) -> float:
        return self.settings.top_p or 1.0

    @property
    def penalised(self) -> bool:
        asked = self.settings
        return bool(
            asked.repetition_penalty != 1 or asked.presence_penalty or asked.frequency_penalty
        )

    @classmethod
    def admit(cls, prompt: list[int], values: Mapping[str, Any], terms: Terms) -> Self:
        """Raises RequestError. A value outside the terms is refused, never adjusted."""
        rule, settings = parse_settings(values)
        if rule.needs_pivot_head and not terms.has_pivot_head:
            raise RequestError(
                "verifier",
                f"{rule.name} needs a pivot head for this target. Make one with `draftgate pivot "
                "label` and `draftgate pivot train`, then start with --pivot-head FILE",
            )
        _check_ids(prompt, settings, terms.vocab_size)
        strict_tokens, gamma = _correction(settings, terms.limits.min_strict_tokens)
        longest = terms.limits.max_request_seconds
        if (settings.timeout_s or 0) > longest:
            raise RequestError("timeout_s", f"must be at most {longest:g} on this server")
        samples = bool(settings.top_k or settings.top_p)
        asked_k, largest_k = settings.num_draft_tokens, terms.limits.max_draft_tokens
        if (asked_k or 0) > largest_k:
            raise RequestError("num_draft_tokens", f"must be at most {largest_k} on this server")
        return cls(
            prompt=prompt,
            rule=rule,
            settings=settings,
            max_tokens=_max_tokens(len(prompt), settings, terms.context),
            k=min(DEFAULT_DRAFT_TOKENS, largest_k) if asked_k is None else asked_k,
            # A seed repeats only at a fixed k.
            adaptive=terms.adaptive and asked_k is None and settings.seed is None,
            temperature=float(samples) if settings.temperature is None else settings.temperature,
            strict_tokens=strict_tokens,
            gamma=gamma,
            timeout_s=settings.timeout_s or longest,
        )


def parse_settings(values: Mapping[str, Any]) -> tuple[Rule, Settings]:
    general = dict(values)
    if "preset" in general:
        raise RequestError("preset", "this server defines no presets")
    name = general.pop("verifier", "lossless")
    rule = RULES.get(str(name).strip().lower())
    if rule is None:
        raise RequestError(
            "verifier",
            f"must be one of {', '.join(RULES)}; got {quoted(name)}, "
            f"and the nearest is {nearest(str(name), RULES)!r}",
        )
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
            raise unknown_name(key, {"verifier": None, **Settings.model_fields, **_RULE_PARAMETERS})
    return rule.parse(own), Settings.parse(general)


def _check_ids(prompt: list[int], settings: Settings, vocab_size: int) -> None:
    if not prompt:
        raise RequestError("input_ids", "must hold at least one token")
    if min(prompt) < 0 or max(prompt) >= vocab_size:
        raise RequestError("input_ids", f"every id must be from 0 to {vocab_size - 1}")
    if (settings.end_id or 0) >= vocab_size:
        raise RequestError("end_id", f"must be from 0 to {vocab_size - 1}, or -1 for none")


def _max_tokens(prompt_length: int, settings: Settings, context: int) -> int:
    room = context - prompt_length
    if room < 1:
        raise RequestError(
            "prompt", f"has {prompt_length} tokens; the context of {context} takes {context - 1}"
        )
    max_tokens = settings.max_tokens or min(max(DEFAULT_MAX_TOKENS, settings.min_tokens), room)
    if max_tokens > room:
        raise RequestError(
            "max_tokens",
            f"must be at most {room}: the prompt takes {prompt_length} of the context's {context} "
            f"tokens; got {quoted(max_tokens)}",
        )
    if settings.min_tokens > max_tokens:
        raise RequestError("min_tokens", f"must be at most max_tokens, which is {max_tokens}")
    return max_tokens


def _correction(settings: Settings, floor: int) -> tuple[int, float]:
    strict_tokens = settings.strict_tokens
    if strict_tokens is None:
        strict_tokens = max(DEFAULT_STRICT_TOKENS, floor)
    if strict_tokens < floor:
        raise RequestError(
            "strict_tokens",
            f"must be at least {floor}, this server's --min-strict-tokens; got {strict_tokens}",
        )
    if settings.gamma is not None and settings.schedule != "power":
        raise RequestError("gamma", f"applies only to schedule power, not to {settings.schedule}")
    gamma = settings.gamma or DEFAULT_GAMMA
    if floor and gamma < 1:
        raise RequestError("gamma", "must be at least 1 on a server with --min-strict-tokens")
    return strict_tokens, gamma
