"""A blocking connection with buffers in both directions."""

import json
import socket
from contextlib import suppress
from typing import Any

# Large transfers go on in pieces, so that the next hop works on one while this hop reads another.
_PIECE_BYTES = 128 << 10
_MAX_MESSAGE_BYTES = 16 << 10


class Channel:
    """One thread uses it at a time, but any may `interrupt` it. Its methods raise OSError, also at the stream's end."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._reader, self._unsent = connection, connection.makefile("rb", _PIECE_BYTES), bytearray()
        self.sent_bytes = self.received_bytes = 0

    def read(self, n_bytes: int) -> bytes:
        if len(data := self._reader.read(n_bytes)) < n_bytes:
            raise ConnectionError("the connection was closed")
        self.received_bytes += n_bytes
        return data

    def write(self, data: bytes) -> None:
        """Keeps small writes until `flush`, so that they share a packet and wake the peer once."""
        self._unsent += data
        if len(self._unsent) >= _PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            self.socket.sendall(self._unsent)
            self.sent_bytes += len(self._unsent)
            self._unsent.clear()

    def copy_to(self, target: "Channel", n_bytes: int) -> None:
        for done in range(0, n_bytes, _PIECE_BYTES):
            target.write(self.read(min(n_bytes - done, _PIECE_BYTES)))

    def send_message(self, **fields: object) -> None:
        self.write(json.dumps(fields).encode() + b"\n")
        self.flush()

    def receive_message(self) -> dict[str, Any]:
        if not (line := self._reader.readline(_MAX_MESSAGE_BYTES)):
            raise ConnectionError("the connection was closed")
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise OSError("it does not speak the protocol of kvrelay's lenders")

    def interrupt(self) -> None:
        """Ends the connection, and with it any call that waits on it."""
        with suppress(OSError):
            # Not TLS's own shutdown, which would pull its state from under a thread that is reading.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
