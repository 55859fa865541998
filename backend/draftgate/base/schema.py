"""The pydantic base of all user settings. It forgives letter case, and refuses unknown names."""

import types
from collections.abc import Mapping
from typing import Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from draftgate.base.errors import RequestError, quoted, suggestion

_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def _kind(field: FieldInfo) -> Any:
    """The field's type, without its `| None`."""
    optional = get_origin(field.annotation) in (Union, types.UnionType)
    return get_args(field.annotation)[0] if optional else field.annotation


def choices(field: FieldInfo) -> tuple[str, ...]:
    kind = _kind(field)
    return get_args(kind) if get_origin(kind) is Literal else ()


def _allowed(field: FieldInfo) -> str | None:
    if names := choices(field):
        return "one of " + ", ".join(names)
    bounds = [
        f"{words} {getattr(constraint, bound)}"
        for constraint in field.metadata
        for bound, words in _BOUNDS.items()
        if hasattr(constraint, bound)
    ]
    kind = _KINDS.get(_kind(field))
    return f"{kind}, {' and '.join(bounds)}" if bounds else kind


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and _kind(field) in (int, float):
            raise ValueError(f"must be {_allowed(field)}; got {value}")
        return value.strip().lower() if isinstance(value, str) and choices(field) else value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validates the values. A RequestError names the first faulty field and its allowed values."""
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            fault = invalid.errors()[0]
        name = str(fault["loc"][0]) if fault["loc"] else "settings"
        if name not in cls.model_fields:
            raise unknown_name(name, cls.model_fields)
        if fault["type"] == "value_error":
            raise RequestError(name, str(fault["ctx"]["error"]))
        if fault["type"] == "missing":
            raise RequestError(name, "is required")
        allowed = _allowed(cls.model_fields[name])
        problem = f"must be {allowed}" if allowed else fault["msg"]
        raise RequestError(name, f"{problem}; got {quoted(fault['input'])}")


def unknown_name(name: str, known: Mapping[str, Any]) -> RequestError:
    shown = name if name.isidentifier() and len(name) <= 60 else quoted(name)
    return RequestError(
        shown, "unknown name" + suggestion(name, known, "; the nearest valid one is")
    )
