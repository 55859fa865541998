"""A question and its answer, as JSON, between two processes of one user."""

import errno
import json
import os
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

PATIENCE_SECONDS = 3
_LONGEST_QUESTION = 1 << 16
_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid

Answerer = Callable[[dict[str, Any]], Any]


def address_of(name: str) -> str:
    """An abstract socket's, which leaves no file behind."""
    return f"\0draftgate-{name}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions of its own, so the other end has to be checked."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)[1] in (0, os.geteuid())


class Answering(socketserver.UnixStreamServer):
    request_queue_size = 128  # each process of the gate may ask at the same time

    def __init__(self, name: str, answer: Answerer) -> None:
        class Handler(socketserver.StreamRequestHandler):
            timeout = PATIENCE_SECONDS

            def handle(self) -> None:
                with suppress(OSError):  # whoever asked has stopped waiting
                    if question := self.rfile.readline(_LONGEST_QUESTION):
                        self.wfile.write(json.dumps(answer(json.loads(question))).encode())

        super().__init__(address_of(name), Handler)
        threading.Thread(
            target=self.serve_forever, args=(0.2,), name="draftgate-answering", daemon=True
        ).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return is_own_user(request)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def exists(name: str) -> bool:
    """Even if its process is too busy to answer."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.setblocking(False)
        return channel.connect_ex(address_of(name)) != errno.ECONNREFUSED


def ask(
    name: str, question: dict[str, Any], if_silent: Any, seconds: float = PATIENCE_SECONDS
) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(seconds)
            channel.connect(address_of(name))
            channel.sendall(json.dumps(question).encode() + b"\n")
            with channel.makefile("rb") as reply:
                return json.load(reply)
    except (OSError, ValueError):
        return if_silent
