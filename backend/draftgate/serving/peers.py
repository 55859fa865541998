"""Lets the instances of one Triton model ask each other a question.

Triton gives a request to whichever instance it likes, so a `stop` or a health probe has to reach the
others from there. Each instance is a process of its own.
"""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 3
_LONGEST_QUESTION = 1 << 16

Answerer = Callable[[dict[str, Any]], Any]


class Peers:
    def __init__(self, group: str, index: int, count: int, answer: Answerer) -> None:
        # Abstract sockets, named after the server's process, leave no file behind.
        self._addresses = [f"\0draftgate-{os.getppid()}-{group}-{each}" for each in range(count)]
        self._own, self._answer = self._addresses[index], answer
        self._server: socketserver.BaseServer | None = None
        if count == 1:
            return

        class Handler(socketserver.StreamRequestHandler):
            timeout = _PATIENCE_SECONDS

            def handle(self) -> None:
                question = json.loads(self.rfile.readline(_LONGEST_QUESTION))
                self.wfile.write(json.dumps(answer(question)).encode())

        self._server = socketserver.UnixStreamServer(self._own, Handler)
        threading.Thread(
            target=self._server.serve_forever, name="draftgate-peers", daemon=True
        ).start()

    def ask_all(self, question: dict[str, Any], if_silent: Any) -> list[Any]:
        """Every instance's answer, this one's included."""
        return [
            self._answer(question) if address == self._own else _ask(address, question, if_silent)
            for address in self._addresses
        ]

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()


def _ask(address: str, question: dict[str, Any], if_silent: Any) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(_PATIENCE_SECONDS)
            channel.connect(address)
            channel.sendall(json.dumps(question).encode() + b"\n")
            with channel.makefile("rb") as reply:
                return json.load(reply)
    except (OSError, ValueError):
        return if_silent
