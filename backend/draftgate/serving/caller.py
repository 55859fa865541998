"""What a request says about who sent it. These parameters never reach the engine."""

import re
import uuid
from dataclasses import dataclass, field
from typing import Any, Self

API_KEY_VARIABLE = "DRAFTGATE_API_KEY"
GATE_PREFIX = "gate_"  # of the parameters that only the gate sets
# With `health`, these make a request a question of the gate's: describe, abandon or refuse.
GATE_ASKS, GATE_REFUSAL = "gate_asks", "gate_refusal"

_PORTS = ("http", "grpc", "openai")
_USABLE_ID = re.compile(r"[!-~]{1,128}")


@dataclass(frozen=True)
class Caller:
    request_id: str  # for receipts and the log. Unlike `id`, it cancels nothing
    secret: Any = field(default=None, repr=False)
    port: str = "triton"
    ticket: str = ""  # by which the gate abandons it

    @classmethod
    def arriving(cls, port: str, authorization: str | None, request_id: Any) -> Self:
        """At the gate, from two headers."""
        scheme, _, secret = (authorization or "").strip().partition(" ")
        offered = secret.strip() if scheme.lower() == "bearer" else None
        return cls(_first_usable(request_id), offered, port, uuid.uuid4().hex)

    @classmethod
    def take(cls, parameters: dict[str, Any], triton_id: str) -> Self:
        """Inside Triton. Removes its own from `parameters`."""
        port, ticket = parameters.pop("gate_port", None), parameters.pop("gate_ticket", "")
        return cls(
            _first_usable(parameters.pop("request_id", None), parameters.get("id"), triton_id),
            parameters.pop("api_key", None),
            port if port in _PORTS else "triton",
            str(ticket)[:64],
        )

    def with_own(self, request_id: Any, secret: Any) -> Self:
        """A request's own parameters go over its headers."""
        offered = secret if isinstance(secret, str) else self.secret
        return type(self)(
            _first_usable(request_id, self.request_id), offered, self.port, self.ticket
        )

    @property
    def parameters(self) -> dict[str, str]:
        given = {"request_id": self.request_id, "gate_port": self.port, "gate_ticket": self.ticket}
        return given | ({"api_key": self.secret} if self.secret else {})


def _first_usable(*ids: Any) -> str:
    usable = (each for each in ids if isinstance(each, str) and _USABLE_ID.fullmatch(each))
    return next(usable, None) or uuid.uuid4().hex
