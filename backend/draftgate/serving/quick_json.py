"""Fast JSON for replies and receipts, which can be large and are written while others wait.

A receipt repeats some of a client's text. That text may hold a lone surrogate, which msgspec refuses
and the standard library escapes.
"""

import json
from typing import Any

import msgspec


def dumps(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()


def loads(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)
