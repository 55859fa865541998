"""Parses JSON from clients and users, refusing ambiguous or deeply nested input."""

import json
from itertools import chain
from typing import Any

from draftgate.base.errors import RequestError, quoted

MAX_JSON_DEPTH = 32


class TooDeepError(RequestError):
    def __init__(self, field: str) -> None:
        super().__init__(field, f"must nest at most {MAX_JSON_DEPTH} levels deep")


def parse_object(field: str, text: str) -> dict[str, Any]:
    parsed = parse_json(field, text)
    if not isinstance(parsed, dict):
        raise RequestError(field, "must be a JSON object")
    return parsed


def parse_json(field: str, text: str) -> Any:
    """Refuses duplicate keys, which two parsers may read differently, and deep nesting."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise RequestError(field, f"the key {quoted(key)} is given twice")
            result[key] = value
        return result

    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise TooDeepError(field) from None
    except ValueError as error:
        raise RequestError(field, f"must be valid JSON: {error}") from None
    level = [parsed]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return parsed
        members = (each.values() if isinstance(each, dict) else each for each in containers)
        level = list(chain.from_iterable(members))
    raise TooDeepError(field)


def parse_objects(field: str, text: str) -> list[dict[str, Any]]:
    items = parse_json(field, text)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise RequestError(field, "must be a JSON list of objects")
    return items
