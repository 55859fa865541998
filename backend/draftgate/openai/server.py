"""Runs the routes on a thread, beside the launcher."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from draftgate.base.errors import SetupError
from draftgate.openai.app import Site, make_app
from draftgate.text.streaming import Vocabulary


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


def speller(vocabulary: Vocabulary) -> Callable[[int], str]:
    """A token's text. It is decoded after another, since alone it may lose its leading space."""
    anchor = next(token for token in range(vocabulary.size) if vocabulary.decode([token]).isalnum())
    skip = len(vocabulary.decode([anchor]))
    return lambda token: vocabulary.special.get(token) or vocabulary.decode([anchor, token])[skip:]
