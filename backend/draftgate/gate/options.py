"""What an operator chooses for the public ports."""

import ipaddress
import os
import resource
import socket

from pydantic import Field

from draftgate.base.errors import SetupError
from draftgate.base.schema import Schema
from draftgate.serving.caller import API_KEY_VARIABLE

_MOST_USUAL_PROCESSES = 4


class PortOptions(Schema):
    allow_anonymous: bool = Field(
        False, description="Listen beyond loopback though no key is set, so that anyone may call."
    )
    port_processes: int | None = Field(
        None,
        ge=1,
        le=64,
        description="Processes that share the ports. "
        f"Default: one for every two cores, up to {_MOST_USUAL_PROCESSES}.",
    )
    max_connections: int = Field(
        2048, ge=1, description="Connections that each of those processes holds on a port."
    )
    client_timeout_seconds: float = Field(
        30,
        gt=0,
        le=86_400,
        description="A client that sends no request, or reads nothing, for so long is disconnected.",
    )

    @property
    def processes(self) -> int:
        usual = min(len(os.sched_getaffinity(0)) // 2, _MOST_USUAL_PROCESSES)
        return self.port_processes or max(1, usual)

    def needs_key(self, host: str) -> bool:
        """Whether a port on this interface may serve only those who have a key."""
        return not (self.allow_anonymous or _is_loopback(host))


def allow_many_descriptors() -> None:
    """For this process and those that it starts. The usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def anonymous_error(flag: str, host: str) -> SetupError:
    return SetupError(
        f"{flag} {host} reaches beyond this machine, and no key is set, so anyone could call. "
        f"Set {API_KEY_VARIABLE} or the server's --keys, or pass --allow-anonymous."
    )


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
