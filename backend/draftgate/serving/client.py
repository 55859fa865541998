"""A client of the models' HTTP routes, with no dependencies."""

import contextlib
import ipaddress
import json
import uuid
from collections.abc import Generator, Mapping
from functools import cache
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import OpenerDirector, ProxyHandler, build_opener

from draftgate.base.errors import DraftgateError, quoted
from draftgate.serving.signature import LIST_OUTPUTS, model_for

Events = Generator[dict[str, Any], None, None]

_BRIEF_SECONDS = 5


class ServerError(DraftgateError):
    """The server refused or failed a request, or could not be reached."""


def is_ready(url: str) -> bool:
    try:
        with _open(url, "ensemble/ready", None, _BRIEF_SECONDS):
            return True
    except ServerError:
        return False


def check_health(url: str) -> None:
    _whole(url, {"health": True}, _BRIEF_SECONDS)


def engine_parameters(url: str) -> dict[str, str]:
    """The model options and limits that the server was configured with."""
    with _open(url, "speculator/config", None, _BRIEF_SECONDS) as response:
        parameters = _event(response.read()).get("parameters", {})
    return {name: entry["string_value"] for name, entry in parameters.items()}


def single(url: str, request: Mapping[str, Any]) -> Events:
    """As `stream`, with one response. Models that cannot stream take this too."""
    request = {"id": uuid.uuid4().hex, **request, "stream": False}
    try:
        event = _whole(url, request, None)
    except KeyboardInterrupt:
        stop(url, request["id"])
        raise
    yield event


def _whole(url: str, request: Mapping[str, Any], timeout: float | None) -> dict[str, Any]:
    with _open(url, f"{model_for(request)}/generate", request, timeout) as response:
        try:
            return _event(response.read())
        except (OSError, HTTPException) as error:
            raise ServerError(f"the connection to {url} broke: {error}") from error


def stop(url: str, request_id: str) -> None:
    with contextlib.suppress(ServerError):
        _whole(url, {"id": request_id, "stop": True}, _BRIEF_SECONDS)


def stream(url: str, request: Mapping[str, Any]) -> Events:
    """Yields each response. Leaving early stops the generation, which closing the stream would not."""
    request = {"id": uuid.uuid4().hex, **request, "stream": True}
    finished = False
    with _open(url, f"{model_for(request)}/generate_stream", request, None) as lines:
        try:
            for line in lines:
                if line.startswith(b"data:"):
                    event = _event(line.removeprefix(b"data:"))
                    finished = "finish_reason" in event
                    yield event
        except (OSError, HTTPException) as error:
            raise ServerError(f"the connection to {url} broke: {error}") from error
        finally:
            if not finished:
                stop(url, request["id"])
    if not finished:
        raise ServerError(f"{url} ended the stream before its last response")


def merged(events: list[dict[str, Any]]) -> dict[str, Any]:
    """A stream's responses as the one response that it would have been without streaming."""
    whole = dict(events[-1])
    whole["text_output"] = "".join(event["text_output"] for event in events)
    whole["num_output_tokens"] = sum(event["num_output_tokens"] for event in events)
    for name in whole.keys() & LIST_OUTPUTS:
        whole[name] = [item for event in events for item in event[name]]
    return whole


def _event(data: bytes) -> dict[str, Any]:
    try:
        event = json.loads(data)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise ServerError(f"not a draftgate response: {quoted(data)}")
    if "error" in event:
        raise ServerError(event["error"])
    for name in event.keys() & LIST_OUTPUTS:  # Triton's JSON makes a scalar of a one-element tensor
        event[name] = event[name] if isinstance(event[name], list) else [event[name]]
    if "receipt" in event:
        event["receipt"] = json.loads(event["receipt"])
    return event


def _open(url: str, route: str, body: Mapping[str, Any] | None, timeout: float | None) -> Any:
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise ServerError(f"the URL must start with http:// or https://; got {quoted(url)}")
        opener = _opener(direct=_is_local(parts.hostname))
        data = None if body is None else json.dumps(body).encode()
        return opener.open(f"{url.rstrip('/')}/v2/models/{route}", data, timeout)
    except HTTPError as error:
        with error:
            text = error.read().decode(errors="replace")
        try:
            raise ServerError(json.loads(text)["error"]) from None
        except (ValueError, KeyError, TypeError):
            raise ServerError(f"{url} answered {error.code}: {quoted(text, 200)}") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise ServerError(f"cannot reach Triton's HTTP port at {url}: {reason}") from error


@cache
def _opener(direct: bool) -> OpenerDirector:
    """Kept, because making one loads the system's certificates."""
    return build_opener(ProxyHandler({} if direct else None))


def _is_local(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
