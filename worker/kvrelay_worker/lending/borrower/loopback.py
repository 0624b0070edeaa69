"""The port that llama.cpp in this worker dials in place of a lender's. It is open only while the lender is attached."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import psutil

from kvrelay_worker.lending import commands
from kvrelay_worker.lending.channel import Channel


def _accept_own(listener: socket.socket) -> Channel:
    """The next connection from this very process. Another user of the host would get the lender unchecked."""
    while True:
        connection, peer = listener.accept()
        if any(own.laddr == peer for own in psutil.Process().net_connections("tcp4")):
            return Channel(connection)
        connection.close()


def _answer(client: Channel, reply: bytes) -> None:
    _, n_bytes = commands.HEADER.unpack(client.read(commands.HEADER.size))
    client.read(n_bytes)
    commands.send_reply(client, reply)


def _serve(listener: socket.socket, n_devices: int, hand_over: Callable[[int], None]) -> None:
    """llama.cpp connects once to count the devices, and then once for good."""
    with closing(_accept_own(listener)) as counting:
        _answer(counting, commands.HELLO_REPLY)
        _answer(counting, n_devices.to_bytes(4, "little"))
    with closing(_accept_own(listener)) as lasting:
        _answer(lasting, commands.HELLO_REPLY)
        # Never closed: llama.cpp aborts the process when its server hangs up, and only waits while it is silent.
        kept = lasting.socket.dup().detach()
    with suppress(OSError):  # the tunnel has ended, which the worker is about to hear
        hand_over(kept)


@contextmanager
def loopback_port(n_devices: int, hand_over: Callable[[int], None]) -> Iterator[str]:
    """Gives the address for `remote.attach`. `hand_over` gets the descriptor from which its commands then come."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=_serve, args=(listener, n_devices, hand_over), daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        thread.join()
