"""Runs the routes on a thread, in front of a running Triton."""

import asyncio
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from draftgate.base.errors import ServerError, SetupError
from draftgate.openai.app import Site, make_app
from draftgate.openai.upstream import ApiError, Upstream

_JSON_OVERHEAD = 6  # the most that escaping can multiply a text's size by


def site_before(triton: str, names: list[str], api_key: str | None) -> Site:
    """Asks Triton's gRPC port what it serves. `names` take the place of the target's own."""

    async def ask() -> dict[str, Any]:
        upstream = Upstream(triton)
        try:
            return await upstream.probe()
        finally:
            await upstream.close()

    try:
        served = asyncio.run(ask())
    except ApiError as error:
        raise ServerError(
            f"no working draftgate models at the gRPC port {triton}: {error}"
        ) from None
    if not served["streams"]:
        raise SetupError(
            "the OpenAI port needs models that stream, and these were set up with --unary"
        )
    return Site(
        triton,
        list(dict.fromkeys(names)) or [served["target"]],
        served["presets"],
        _JSON_OVERHEAD * served["max_prompt_bytes"] + (1 << 16),
        {name: served[name] for name in ("draft", "quantize", "quantize_draft")},
        api_key,
    )


@contextmanager
def running_front(
    site: Site, listener: socket.socket, drain_seconds: int
) -> Iterator[uvicorn.Server]:
    config = uvicorn.Config(
        make_app(site), log_level="warning", timeout_graceful_shutdown=drain_seconds
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(
        target=server.run, args=([listener],), name="draftgate-openai", daemon=True
    )
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise SetupError("the OpenAI front did not start; its log above gives the reason")
        time.sleep(0.05)
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join(drain_seconds + 1)
