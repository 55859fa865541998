"""Carries control messages between the processes of one user, on abstract Unix sockets."""

import errno
import logging
import os
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from typing import Any, TypeVar, Union

from draftgate.base.errors import DraftgateError, SetupError
from draftgate.serving import messages
from draftgate.serving.messages import ControlMessage, Handlers

R = TypeVar("R")

_REPLY_SECONDS = 3
_STAGE_SECONDS = 20
_CANCEL_SECONDS = 5
_POLL_SECONDS = 0.05
_MAX_MESSAGE_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid
_ANY_MESSAGE: Any = Union[*ControlMessage.__subclasses__()]

_log = logging.getLogger(__name__)


def address_of(name: str) -> str:
    """Return the address of an abstract socket, which leaves no file behind."""
    return f"\0draftgate-{name}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no file permissions, so the peer's user id has to be checked."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)[1] in (0, os.geteuid())


class ControlServer(socketserver.UnixStreamServer):
    """Answers messages on a thread of its own. The default name is the one `ControlClient` finds."""

    request_queue_size = 128  # all of the gate's processes may connect at the same time

    def __init__(self, handlers: Handlers, name: str = "") -> None:
        self._handlers = {messages.LogLine: lambda each: _log.warning("%s", each.line), **handlers}
        address = address_of(name or f"control-{os.getpid()}")
        super().__init__(address, socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=(0.2,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return is_own_user(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(_REPLY_SECONDS)
        with suppress(OSError), request.makefile("rb") as file:  # the sender may have timed out
            if line := file.readline(_MAX_MESSAGE_BYTES):
                try:
                    message = messages.decode(line, _ANY_MESSAGE)
                    reply = {"value": messages.dispatch(self._handlers, message)}
                except DraftgateError as error:
                    reply = {"error": error.to_wire()}
                request.sendall(messages.encode(reply).encode())

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def send(
    name: str, message: ControlMessage[R], seconds: float = _REPLY_SECONDS
) -> R | DraftgateError:
    """Return the reply. An error is returned too, so that a caller can go on to the next process."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as file:
            connection.settimeout(seconds)
            connection.connect(address_of(name))
            connection.sendall(f"{messages.encode(message)}\n".encode())
            reply = messages.decode(file.read(), dict)
    except (OSError, ValueError):
        return SetupError("a model instance does not answer, or is another user's")
    return DraftgateError.from_wire(reply["error"]) if "error" in reply else reply["value"]


class ControlClient:
    """Talks to every model instance under one process: Triton, or the launcher that started it."""

    def __init__(self, pid: int) -> None:
        import psutil

        self._pid, names = pid, []
        with suppress(psutil.NoSuchProcess):
            names = [f"control-{each.pid}" for each in psutil.Process(pid).children(recursive=True)]
        self._names = list(filter(_is_listening, names))

    def reload(self) -> str | None:
        """Have every instance use the new policy and keys, or none. Returns the policy's name."""
        if not self._names:
            raise SetupError(f"process {self._pid} runs no draftgate models")
        replies = self._broadcast(messages.StageReload(), _STAGE_SECONDS)
        problems = [str(each) for each in replies if isinstance(each, DraftgateError)]
        if not problems and len(set(replies)) > 1:
            problems = ["the policy changed while it was being read"]
        errors = self._broadcast(messages.FinishReload(apply=not problems))
        if problems:
            raise SetupError(f"nothing was reloaded: {problems[0]}")
        if any(errors):
            raise SetupError("not every model instance says that it has reloaded; try again")
        return replies[0]

    def drain(self, seconds: float) -> None:
        """Refuse new requests, wait `seconds` for the open ones, and then cancel what is left."""
        for cancel, timeout in ((False, seconds), (True, _CANCEL_SECONDS)):
            deadline = time.monotonic() + timeout
            with suppress(KeyboardInterrupt):  # a second Ctrl-C ends the wait
                while self._drain_once(cancel) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)

    def log(self, line: str) -> None:
        """Have the first instance that answers write a line to the server's own output."""
        for name in self._names:
            if send(name, messages.LogLine(line)) is None:
                return

    def all_answer(self) -> bool:
        replies = (send(name, messages.CheckHealth()) for name in self._names)
        return not any(isinstance(each, DraftgateError) for each in replies)

    def _drain_once(self, cancel: bool) -> int:
        replies = self._broadcast(messages.Drain(cancel=cancel))
        return sum(each for each in replies if isinstance(each, int))

    def _broadcast(
        self, message: ControlMessage[Any], seconds: float = _REPLY_SECONDS
    ) -> list[Any]:
        return [send(name, message, seconds) for name in self._names]


def _is_listening(name: str) -> bool:
    """This is true even of a process that is too busy to answer."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        return connection.connect_ex(address_of(name)) != errno.ECONNREFUSED
