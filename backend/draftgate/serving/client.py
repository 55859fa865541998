"""A client of the models' HTTP routes."""

import contextlib
import ipaddress
import json
import ssl
import uuid
from collections.abc import Generator, Iterator, Mapping
from functools import cache
from typing import Any

import httpx

from draftgate.base.errors import DraftgateError, ServerError, quoted
from draftgate.serving.caller import environment_key
from draftgate.serving.signature import LIST_OUTPUTS, RECEIPT_LISTS, answers_to, model_for

Events = Generator[dict[str, Any], None, None]

_REPLY_SECONDS = 5


def model_states(url: str, **headers: str) -> list[dict[str, str]]:
    """List each model's `state`, with a `reason` if it failed. The list is empty while they load."""
    with (
        contextlib.suppress(ServerError),
        _open(url, "repository/index", {}, _REPLY_SECONDS, **headers) as reply,
    ):
        return json.loads(reply.read())
    return []


def check_health(url: str) -> None:
    _generate(url, {"health": True}, _REPLY_SECONDS)


def engine_parameters(url: str) -> dict[str, str]:
    """Return the model options and limits that the server was configured with."""
    with _open(url, "models/speculator/config", None, _REPLY_SECONDS) as response:
        parameters = _event(response.read()).get("parameters", {})
    return {name: entry["string_value"] for name, entry in parameters.items()}


def single(url: str, request: Mapping[str, Any]) -> Events:
    """Yield one whole response for each answer. This also works with models that cannot stream."""
    if answers_to(request) > 1:  # Triton's plain route carries only one response
        yield from stream(url, request, incremental=False)
        return
    request = {"id": uuid.uuid4().hex, **request, "stream": False}
    try:
        event = _generate(url, request, None)
    except KeyboardInterrupt:
        stop(url, request["id"], request.get("api_key"))
        raise
    yield event


def _generate(url: str, request: Mapping[str, Any], timeout: float | None) -> dict[str, Any]:
    with _open(url, f"models/{model_for(request)}/generate", request, timeout) as response:
        return _event(response.read())


def stop(url: str, request_id: str, api_key: str | None = None) -> None:
    key = {"api_key": api_key} if api_key else {}
    with contextlib.suppress(DraftgateError):
        _generate(url, {"id": request_id, "stop": True} | key, _REPLY_SECONDS)


def with_key(request: Mapping[str, Any]) -> dict[str, Any]:
    """Add the environment's key as a parameter, since Triton's own ports pass on no header."""
    secret = environment_key()
    return ({"api_key": secret} if secret else {}) | dict(request)


def _key_header(request: Mapping[str, Any]) -> dict[str, str]:
    """The gate reads a large body only if the key has come in a header."""
    secret = str(with_key(request).get("api_key", "")).strip()
    usable = secret and secret.isascii() and secret.isprintable()
    return {"authorization": f"Bearer {secret}"} if usable else {}


def stream(url: str, request: Mapping[str, Any], incremental: bool = True) -> Events:
    """Yield each response. Leaving early sends a `stop`, since Triton ignores a closed stream."""
    request = {"id": uuid.uuid4().hex, **request, "stream": incremental}
    unfinished = answers_to(request)
    with _open(url, f"models/{model_for(request)}/generate_stream", request, None) as response:
        try:
            pending = b""
            for part in response.iter_bytes():  # `iter_lines` would also split at U+2028
                *lines, pending = (pending + part).split(b"\n")
                for line in (each for each in lines if each.startswith(b"data:")):
                    event = _event(line.removeprefix(b"data:"))
                    unfinished -= "finish_reason" in event
                    yield event
        finally:
            if unfinished:
                stop(url, request["id"], request.get("api_key"))
    if unfinished:
        raise ServerError(f"{url} ended the stream before its last response")


def merged(events: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge a stream's responses into the one that would have come without streaming."""
    whole = dict(events[-1])
    whole["text_output"] = "".join(event["text_output"] for event in events)
    whole["num_output_tokens"] = sum(event["num_output_tokens"] for event in events)
    for name in whole.keys() & LIST_OUTPUTS:
        whole[name] = [item for event in events for item in event[name]]
    for name in RECEIPT_LISTS:
        parts = [event["receipt"][name] for event in events if name in event.get("receipt", {})]
        if parts:
            whole["receipt"] = whole["receipt"] | {name: [each for part in parts for each in part]}
    return whole


def _event(data: bytes) -> dict[str, Any]:
    try:
        event = json.loads(data)
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise ServerError(f"not a draftgate response: {quoted(data)}")
    if "error" in event:
        raise DraftgateError.from_wire(str(event["error"]))
    for name in event.keys() & LIST_OUTPUTS:  # Triton's JSON makes a scalar of a one-element tensor
        event[name] = event[name] if isinstance(event[name], list) else [event[name]]
    if "receipt" in event:
        event["receipt"] = json.loads(event["receipt"])
    return event


@contextlib.contextmanager
def _open(
    url: str, route: str, body: Mapping[str, Any] | None, timeout: float | None, **headers: str
) -> Iterator[httpx.Response]:
    url, failure = url if "://" in url else f"http://{url}", "cannot reach Triton's HTTP port at"
    if not url.startswith(("http://", "https://")):
        raise ServerError(f"the URL must start with http:// or https://; got {quoted(url)}")
    method, content = (
        ("GET", None) if body is None else ("POST", json.dumps(body and with_key(body)))
    )
    try:
        with http_client(url).stream(
            method,
            f"{url.rstrip('/')}/v2/{route}",
            content=content,
            headers=_key_header(body or {}) | headers,
            timeout=timeout,
        ) as response:
            failure = "lost the connection to"
            if response.is_error:
                if b'"error"' in response.read():
                    _event(response.content.removeprefix(b"data:"))  # this raises the error
                raise ServerError(
                    f"{url} answered {response.status_code}: {quoted(response.text, 200)}"
                )
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ServerError(f"{failure} {url}: {error}") from error


def http_client(url: str) -> httpx.Client:
    """Return a client that uses the environment's proxy, unless the URL is on this machine."""
    return _client(direct=_is_local(httpx.URL(url).host))


@cache
def _client(direct: bool) -> httpx.Client:
    """Creating a client is slow, so it is cached. It keeps no idle connection to hold up a drain."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    verify = ssl.create_default_context()
    return httpx.Client(trust_env=not direct, verify=verify, limits=limits, follow_redirects=True)


def _is_local(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
