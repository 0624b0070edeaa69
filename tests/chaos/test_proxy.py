"""The proxy, between two plain sockets. Only lower bounds on time are tight, since a busy machine only adds to it."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kvrelay_chaos.proxy import Proxy
from kvrelay_common.network import split_address


@pytest.fixture
def link():
    """A proxy, and a function that opens a connection through it and returns both ends."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server.settimeout(10)
        proxy = stack.enter_context(Proxy(f"127.0.0.1:{server.getsockname()[1]}"))

        def connect():
            near = stack.enter_context(socket.create_connection(split_address(proxy.address), 10))
            far = stack.enter_context(server.accept()[0])
            far.settimeout(10)
            near.sendall(b"?")
            assert far.recv(1) == b"?"
            return near, far

        yield proxy, connect


def transfer(source, sink, data):
    with ThreadPoolExecutor(1) as pool, sink.makefile("rb") as stream:
        sending = pool.submit(source.sendall, data)
        assert stream.read(len(data)) == data
        sending.result()


def test_bytes_and_a_half_close_pass(link):
    proxy, connect = link
    near, far = connect()
    data = random.Random(0).randbytes(5 << 20)
    transfer(near, far, data)
    near.shutdown(socket.SHUT_WR)
    assert far.recv(1) == b""
    transfer(far, near, data)
    assert proxy.offered_bytes("down") == len(data)


def test_a_reset_breaks_both_ends_and_not_the_next_connection(link):
    proxy, connect = link
    ends = connect()
    assert proxy.reset() == 1
    for end in ends:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    transfer(*connect(), b"again")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_partition_holds_one_direction_and_its_end_until_healed(link, direction):
    proxy, connect = link
    source, sink = connect()[:: 1 if direction == "up" else -1]
    proxy.partition(direction)
    source.sendall(b"held")
    source.shutdown(socket.SHUT_WR)
    transfer(sink, source, b"passes")
    sink.settimeout(0.2)
    with pytest.raises(TimeoutError):
        sink.recv(1)
    proxy.heal()
    sink.settimeout(10)
    assert (sink.recv(9), sink.recv(9)) == (b"held", b"")


def test_a_delay_is_paid_once_and_not_for_each_chunk(link):
    proxy, connect = link
    near, far = connect()
    proxy.delay(0.4, "up")
    started_s = time.monotonic()
    transfer(near, far, bytes(1 << 20))
    assert 0.39 < time.monotonic() - started_s < 0.4 * 12


def test_connections_share_a_cap(link):
    proxy, connect = link
    pairs = [connect(), connect()]
    proxy.cap(1e6)
    started_s = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda pair: transfer(*pair, bytes(250_000)), pairs))
    assert 0.45 < time.monotonic() - started_s < 4
    proxy.heal()
    started_s = time.monotonic()
    transfer(*pairs[0], bytes(8_000_000))
    assert time.monotonic() - started_s < 6


def test_without_a_target_connections_are_reset():
    with (
        Proxy() as proxy,
        pytest.raises(ConnectionResetError),
        socket.create_connection(split_address(proxy.address), 10) as near,
    ):
        near.recv(1)
