"""The chunk channel: a local socket on which the engine's process streams straight to the gate.

A response through Triton costs three processes several hundred microseconds, and a batch makes one for
each stream in each round. On this channel a whole round is one write. Requests, errors and each
answer's last response still go through Triton, and so does everything for a gate on another machine.
"""

import asyncio
import socket
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from draftgate.serving.control import address_of, is_own_user

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16
_WRITE_TIMEOUT_SECONDS = 10


class Chunk(msgspec.Struct, array_like=True):
    """A streamed response that is not its answer's last. Two fields come from the `Envelope`."""

    call_id: str
    tag: str
    outputs: dict[str, Any]


_DECODER = msgspec.msgpack.Decoder(list[Chunk])


class ChunkWriter:
    def __init__(self, name: str) -> None:
        """Raises OSError unless a process of this user, on this machine, reads that channel."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_WRITE_TIMEOUT_SECONDS)
        try:
            self._socket.connect(address_of(f"chunks-{name}"))
            if not is_own_user(self._socket):
                raise PermissionError("the channel is another user's")
        except OSError:
            self.close()
            raise

    def write(self, chunks: list[Chunk]) -> None:
        """Return once the gate can read the chunks. After one OSError, every write fails."""
        message = msgspec.msgpack.encode(chunks)
        try:
            self._socket.sendall(_LENGTH.pack(len(message)) + message)
        except OSError:
            self.close()  # half of the message may have been sent
            raise

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self._socket.close()


class ChunkReader:
    """The gate's end, on the event loop that creates it. Each engine's process connects once."""

    def __init__(self, deliver: Callable[[Chunk], None]) -> None:
        self.name = uuid.uuid4().hex
        self._deliver, self._loop = deliver, asyncio.get_running_loop()
        self._received: dict[socket.socket, bytearray] = {}
        self._listener = socket.create_server(
            address_of(f"chunks-{self.name}"), family=socket.AF_UNIX
        )
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def catch_up(self) -> None:
        """Deliver every chunk that has been written so far.

        An answer's chunks are written before its last response is given to Triton. So calling this
        before taking a response from Triton keeps the answer in order.
        """
        self._accept()
        for connection in list(self._received):
            self._read(connection)

    def close(self) -> None:
        for each in (self._listener, *self._received):
            self._drop(each)

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                if is_own_user(connection):
                    connection.setblocking(False)
                    self._received[connection] = bytearray()
                    self._loop.add_reader(connection, self._read, connection)
                else:
                    connection.close()

    def _read(self, connection: socket.socket) -> None:
        received = self._received[connection]
        with suppress(BlockingIOError):
            while len(part := connection.recv(_READ_BYTES)) == _READ_BYTES:
                received += part
            received += part
            if not part:
                self._drop(connection)
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:  # the rest of this message has not arrived yet
                break
            for chunk in _DECODER.decode(received[_LENGTH.size : end]):
                self._deliver(chunk)
            del received[:end]

    def _drop(self, connection: socket.socket) -> None:
        self._loop.remove_reader(connection)
        self._received.pop(connection, None)
        connection.close()
