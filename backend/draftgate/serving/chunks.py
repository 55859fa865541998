"""The chunk channel: a local socket on which the engine's process streams straight to the gate.

A response through Triton costs three processes several hundred microseconds, and a batch makes one for
each stream in each round. On this channel a whole round is one write. Requests, errors and each
answer's last response still go through Triton, and so does everything for a gate on another machine.
"""

import socket
import struct
from typing import Any

import msgspec

from draftgate.serving.local_socket import address_of, is_own_user

_LENGTH = struct.Struct("<Q")
_STUCK_SECONDS = 10


class Chunk(msgspec.Struct, array_like=True):
    """A response that is not its answer's last."""

    ticket: str  # which of the gate's callers it is for
    tag: str  # the gate's own note on the request, returned as it came
    outputs: dict[str, Any]


_DECODER = msgspec.msgpack.Decoder(list[Chunk])


def channel_address(name: str) -> str:
    return address_of(f"chunks-{name}")


def take_chunks(received: bytearray) -> list[Chunk]:
    """Removes the messages that have arrived whole, and returns their chunks."""
    chunks: list[Chunk] = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        chunks += _DECODER.decode(received[_LENGTH.size : end])
        del received[:end]
    return chunks


class ChunkWriter:
    def __init__(self, name: str) -> None:
        """Raises OSError unless a process of this user, on this machine, reads that channel."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_STUCK_SECONDS)
        try:
            self._socket.connect(channel_address(name))
            if not is_own_user(self._socket):
                raise PermissionError("the channel is another user's")
        except OSError:
            self.close()
            raise

    def write(self, chunks: list[Chunk]) -> None:
        """When it returns, the gate can read them. After an OSError, every write fails."""
        message = msgspec.msgpack.encode(chunks)
        try:
            self._socket.sendall(_LENGTH.pack(len(message)) + message)
        except OSError:
            self.close()  # half a message may have gone
            raise

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self) -> None:
        self._socket.close()
