"""What a request says about who sent it. These parameters never reach the engine."""

import os
import re
import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

API_KEY_VARIABLE = "DRAFTGATE_API_KEY"
GATE_PREFIX = "gate_"  # of the parameters that only the gate sets
# With `health`, these make a request a question of the gate's: describe, abandon or refuse.
GATE_ASKS, GATE_REFUSAL = "gate_asks", "gate_refusal"

_PORTS = ("http", "grpc", "openai")
_CHANNEL_NAME = re.compile(r"[0-9a-f]{32}")
_USABLE_ID = re.compile(r"[!-~]{1,128}")


@dataclass(frozen=True)
class Caller:
    request_id: str  # for receipts and the log. Unlike `id`, it cancels nothing
    secret: Any = field(default=None, repr=False)
    port: str = "triton"
    ticket: str = ""  # by which the gate abandons it, and knows its chunks
    channel: str = ""  # the gate's chunk channel
    tag: str = ""  # which each chunk on that channel carries back
    arrived: float = field(default_factory=time.time, compare=False)

    @classmethod
    def arriving(cls, port: str, authorization: str | None, request_id: Any) -> Self:
        """At the gate, from two headers."""
        scheme, _, secret = (authorization or "").strip().partition(" ")
        offered = secret.strip() if scheme.lower() == "bearer" else None
        return cls(_first_usable(request_id), offered, port, secrets.token_hex(16))

    @classmethod
    def take(cls, parameters: dict[str, Any], triton_id: str) -> Self:
        """Inside Triton. Removes its own from `parameters`."""
        port, ticket = parameters.pop("gate_port", None), parameters.pop("gate_ticket", "")
        channel = str(parameters.pop("gate_channel", ""))
        own_id = parameters.pop("request_id", None)
        return cls(
            request_id=_first_usable(own_id, parameters.get("id"), triton_id),
            secret=parameters.pop("api_key", None),
            port=port if port in _PORTS else "triton",
            ticket=str(ticket)[:64],
            channel=channel if _CHANNEL_NAME.fullmatch(channel) else "",
            tag=str(parameters.pop("gate_tag", "")),
        )

    def again(self, request_id: Any) -> Self:
        """For the next request on the same gRPC stream."""
        return replace(self, request_id=_first_usable(request_id), arrived=time.time())

    def with_own(self, request_id: Any, secret: Any) -> Self:
        """A request's own parameters go over its headers."""
        offered = secret if isinstance(secret, str) else self.secret
        return replace(self, request_id=_first_usable(request_id, self.request_id), secret=offered)

    def by_channel(self, channel: str, tag: str) -> Self:
        return replace(self, channel=channel, tag=tag)

    def knows(self, key: str) -> bool:
        offered = self.secret.strip() if isinstance(self.secret, str) else ""
        return secrets.compare_digest(
            offered.encode(errors="replace"), key.encode(errors="surrogateescape")
        )

    @property
    def parameters(self) -> dict[str, str]:
        given = {"request_id": self.request_id, "gate_port": self.port, "gate_ticket": self.ticket}
        if self.channel:
            given |= {"gate_channel": self.channel, "gate_tag": self.tag}
        return given | ({"api_key": self.secret} if self.secret else {})


def environment_key() -> str:
    """Empty if none is set."""
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _first_usable(*ids: Any) -> str:
    usable = (each for each in ids if isinstance(each, str) and _USABLE_ID.fullmatch(each))
    return next(usable, None) or secrets.token_hex(16)
