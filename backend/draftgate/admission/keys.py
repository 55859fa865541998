"""Reads the operator's file of API keys. No error message from here quotes a secret."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from draftgate.base.errors import UnauthorizedError
from draftgate.base.toml_files import TomlFile, character_name

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_NOT_IN_A_HEADER = re.compile(r"[^!-~]")
_SECRET_LENGTHS = range(16, 513)


@dataclass(frozen=True)
class Keys:
    names: tuple[str, ...]
    # Keyed by each secret's SHA-256, so that the time of a look-up reveals nothing about a secret.
    _owners: Mapping[bytes, str] = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        file = TomlFile(path, "the keys file", all_secret=True)
        table = file.content.get("keys")
        strays = [name for name in file.content if name not in ("version", "keys")]
        if strays or not (table and isinstance(table, dict)):
            problem = 'it must hold a table [keys] of name = "secret", and no more'
            raise file.refusal(problem, strays[0] if strays else "keys")
        names, owners = list[str](), dict[bytes, str]()
        for number, (written, secrets) in enumerate(table.items(), 1):
            name = written.lower()
            try:
                _check_name(name, names)
                for secret in secrets if isinstance(secrets, list) else [secrets]:
                    if owners.setdefault(_digest(_checked_secret(secret)), name) != name:
                        raise ValueError("its secret is another key's too")
            except ValueError as error:
                # Name the key by its number, since a wrong name may be a secret on the wrong side of `=`.
                raise file.refusal(f"key {number}: {error}", f"keys.{written}") from None
            names.append(name)
        return cls(tuple(names), owners)

    def name_of(self, secret: Any) -> str:
        name = self._owners.get(_digest(secret)) if isinstance(secret, str) else None
        if name is None:
            raise UnauthorizedError()
        return name


def _check_name(name: str, earlier: list[str]) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError("a name has 1 to 64 letters, digits, dots and dashes")
    if name in earlier:
        raise ValueError("its name differs from another only in letter case")


def _checked_secret(secret: Any) -> str:
    if isinstance(secret, dict):
        raise ValueError(
            "it is a table, and not a secret. TOML makes one of a name with a dot, unless the name "
            'is in quotes, as in "team.a" = "secret". A key\'s limits go in the policy'
        )
    if not isinstance(secret, str):
        raise ValueError("a secret is text, in quotes")
    if odd := _NOT_IN_A_HEADER.search(secret.strip()):
        raise ValueError(f"its secret has {character_name(odd[0])}, which no client can send")
    if len(secret.strip()) not in _SECRET_LENGTHS:
        raise ValueError("a secret has 16 to 512 characters")
    return secret


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()
