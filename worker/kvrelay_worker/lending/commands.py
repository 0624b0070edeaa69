"""What the two ends of a loan must know of llama.cpp's RPC protocol, and the loop that passes its commands on.

A command is a byte, a length and a body. Some get a reply, which is a length and a body, before the next is sent.
"""

import struct
from typing import NamedTuple, NoReturn

from kvrelay_worker.lending.channel import Channel

# llama.cpp's own check lets the last number differ, although that changes with the numbering of its operations.
RPC_VERSION = (10, 0, 2)

HEADER, LENGTH = struct.Struct("<BQ"), struct.Struct("<Q")
FREE_BUFFER, SET_TENSOR, GET_TENSOR, GET_DEVICE_MEMORY, INIT_TENSOR = 4, 6, 8, 11, 12
HELLO, DEVICE_COUNT, COMM_INIT = 14, 15, 20
# Ours: a SET_TENSOR that has a length and a digest in place of its data. The reply is one byte, and after a zero
# the data follows.
OFFER_WEIGHTS = 128
OFFER = struct.Struct("<Q32s")
MAX_OFFER_BYTES = 4 << 20

_ANSWERED = frozenset([0, 1, 2, 3, 7, GET_TENSOR, 9, GET_DEVICE_MEMORY, 13, HELLO, DEVICE_COUNT, 19, COMM_INIT])
# Nothing sees their effect before a later command, so they wait for that one.
_HELD = frozenset([SET_TENSOR, INIT_TENSOR])

TENSOR_BYTES = 296
# After the tensor: in SET_TENSOR a flag and an offset, and in GET_TENSOR an offset and a length.
SET_PLACE, GET_PLACE = struct.Struct("<BQ"), struct.Struct("<QQ")
_TENSOR = struct.Struct("<12xQ4xI8x4xI184x64s")
# In a HELLO these would offer a transport other than this connection. We offer none.
_NO_CAPABILITIES = bytes(24)
HELLO_REPLY = bytes([*RPC_VERSION, 0]) + _NO_CAPABILITIES


class Tensor(NamedTuple):
    """The part of a tensor's description that we read."""

    buffer: int
    n_rows: int
    row_bytes: int
    name: bytes

    @classmethod
    def parse(cls, body: bytes) -> "Tensor":
        buffer, n_rows, row_bytes, name = _TENSOR.unpack_from(body)
        return cls(buffer, n_rows, row_bytes, name.rstrip(b"\0"))


def write_command(server: Channel, command: int, body: bytes = b"") -> None:
    server.write(HEADER.pack(command, len(body)) + body)


def read_length(server: Channel) -> int:
    return int(LENGTH.unpack(server.read(LENGTH.size))[0])


def send_reply(client: Channel, body: bytes) -> None:
    client.write(LENGTH.pack(len(body)))
    client.write(body)
    client.flush()


def ask(server: Channel, command: int, body: bytes, reply_bytes: int) -> bytes:
    """Sends a command, and returns its reply. Raises OSError, also for a reply of another length."""
    write_command(server, command, body)
    server.flush()
    if read_length(server) != reply_bytes:
        raise OSError("it does not speak this version of llama.cpp's RPC protocol")
    return server.read(reply_bytes)


def say_hello(server: Channel) -> tuple[int, ...]:
    """Opens a session with llama.cpp's server, and returns the version of its protocol."""
    return tuple(ask(server, HELLO, _NO_CAPABILITIES, len(HELLO_REPLY))[: len(RPC_VERSION)])


def count_devices(server: Channel) -> int:
    return int.from_bytes(ask(server, DEVICE_COUNT, b"", 4), "little")


class Forwarder:
    """Passes a client's commands to a server, and the replies back. It never waits for more than the protocol does."""

    def __init__(self, client: Channel, server: Channel) -> None:
        self._client, self._server = client, server
        self.round_trips = 0
        # The server has answered the last command, so it has nothing left to do.
        self._is_settled = True

    def run(self) -> NoReturn:
        """Raises OSError when either side is gone."""
        while True:
            self._handle(*HEADER.unpack(self._client.read(HEADER.size)))

    def _handle(self, command: int, n_bytes: int) -> None:
        self._forward(command, n_bytes)

    def _forward(self, command: int, n_bytes: int, start: bytes = b"") -> None:
        """`start` is what has been read of the body already."""
        client, server = self._client, self._server
        server.write(HEADER.pack(command, n_bytes) + start)
        client.copy_to(server, n_bytes - len(start))
        self._is_settled = command in _ANSWERED
        if command not in _HELD:
            server.flush()
        if self._is_settled:
            self.round_trips += 1
            client.write(LENGTH.pack(reply_bytes := read_length(server)))
            server.copy_to(client, reply_bytes)
            client.flush()
