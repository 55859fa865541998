"""The gate's end of the chunk channel."""

import asyncio
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress

from draftgate.serving.chunks import Chunk, channel_address, take_chunks
from draftgate.serving.local_socket import is_own_user

_READ_BYTES = 1 << 16


class ChunkReader:
    """It belongs to the event loop that makes it. Each engine's process connects once."""

    def __init__(self, deliver: Callable[[Chunk], None]) -> None:
        self.name = uuid.uuid4().hex
        self._deliver, self._loop = deliver, asyncio.get_running_loop()
        self._received: dict[socket.socket, bytearray] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(channel_address(self.name))
        self._listener.listen()
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)

    def catch_up(self) -> None:
        """Deliver all that has been written so far.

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
        for chunk in take_chunks(received):
            self._deliver(chunk)

    def _drop(self, connection: socket.socket) -> None:
        self._loop.remove_reader(connection)
        self._received.pop(connection, None)
        connection.close()
