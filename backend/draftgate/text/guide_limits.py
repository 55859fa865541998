"""Refuses a schema or a grammar that is small in bytes and yet too costly to enforce.

llguidance cannot be interrupted while it compiles, and meets some of its own limits only in the
middle of an answer. These checks come before either.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from draftgate.base.errors import RequestError

MAX_OPTIONAL_PROPERTIES = 500  # of one object; any of them may come next
MAX_ALTERNATIVES = 2000  # at one place
MAX_PATTERN_PAIRS = 100_000  # patternProperties are compared in pairs, again at each use
MAX_EMBEDDED_SCHEMAS = 1024
MAX_GBNF_WORK = 16_000_000  # rules times characters; conversion may reread the grammar per rule

_EMBEDDED_SCHEMA = re.compile(r"%json\b[^{]{0,1024}")


def check_schemas(field: str, schemas: list[Any]) -> None:
    patterns, uses = 0, 1
    for schema in _objects(schemas):
        required = {each for each in _member(schema, "required", list) if isinstance(each, str)}
        optional = len(_member(schema, "properties", dict).keys() - required)
        _check(field, optional, MAX_OPTIONAL_PROPERTIES, "optional properties in one object")
        # The parser tracks each branch separately. An enum's plain values cost it nothing.
        branches = len(_member(schema, "anyOf", list)) + len(_member(schema, "oneOf", list))
        branches += sum(isinstance(each, dict | list) for each in _member(schema, "enum", list))
        _check(field, branches, MAX_ALTERNATIVES, "alternatives in one place")
        patterns += len(_member(schema, "patternProperties", dict))
        uses += branches + ("$ref" in schema)
    most = math.isqrt(MAX_PATTERN_PAIRS // uses)
    _check(
        field, patterns, most, f"patternProperties beside {uses - 1} references and alternatives"
    )


def check_lark(field: str, source: str) -> None:
    starts = [each.end() for each in _EMBEDDED_SCHEMA.finditer(source)]
    _check(field, len(starts), MAX_EMBEDDED_SCHEMAS, "embedded schemas")
    schemas = []
    for start in starts:
        with suppress(ValueError, RecursionError):  # llguidance then says what is wrong with it
            schemas.append(json.JSONDecoder().raw_decode(source, start)[0])
    check_schemas(field, schemas)


def check_gbnf(field: str, source: str) -> None:
    most = MAX_GBNF_WORK // max(1, len(source))
    _check(field, source.count("::="), most, f"rules in a GBNF grammar of {len(source)} characters")


def _check(field: str, count: int, most: int, things: str) -> None:
    if count > most:
        raise RequestError(field, f"can be enforced with at most {most} {things}; got {count}")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every JSON object at any depth and under any key, since a `$ref` may point anywhere."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _member(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if its type is wrong: a property may have a keyword's name."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
