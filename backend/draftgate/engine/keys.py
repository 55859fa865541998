"""The operator's keys file. No message from here quotes a secret."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from draftgate.base.errors import RequestError, UnauthorizedError
from draftgate.base.toml_files import read_toml

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_SECRET = re.compile(r"[!-~]{16,512}")  # what any client can put in a header


@dataclass(frozen=True)
class Keys:
    names: tuple[str, ...]
    # By digest, so that the time of a look-up says nothing about a secret.
    _owners: Mapping[bytes, str] = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_toml(path, "the keys file", cls._parse)

    def name_of(self, secret: Any) -> str:
        name = self._owners.get(_digest(secret)) if isinstance(secret, str) else None
        if name is None:
            raise UnauthorizedError()
        return name

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> Self:
        table = content.get("keys")
        if content.keys() - {"version", "keys"} or not (table and isinstance(table, dict)):
            raise RequestError(
                "keys", 'it must hold a table [keys] of name = "secret", and no more'
            )
        names, owners = list[str](), dict[bytes, str]()
        for number, (written, secrets) in enumerate(table.items(), 1):
            # By its place, since a name that is wrong may be a secret on the wrong side.
            place, name = f"key {number}", written.lower()
            if not _NAME.fullmatch(name):
                raise RequestError(place, "a name has 1 to 64 letters, digits, dots and dashes")
            if name in names:
                raise RequestError(place, "its name differs from another only in letter case")
            names.append(name)
            for secret in secrets if isinstance(secrets, list) else [secrets]:
                if not (isinstance(secret, str) and _SECRET.fullmatch(secret.strip())):
                    raise RequestError(
                        place, "a secret has 16 to 512 ASCII characters, and no space"
                    )
                if owners.setdefault(_digest(secret), name) != name:
                    raise RequestError(place, "its secret is another key's too")
        return cls(tuple(names), owners)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()
