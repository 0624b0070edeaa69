"""A TCP proxy on loopback whose link can be reset, partitioned, delayed and capped.

Like TCP over a bad network it never loses or reorders bytes: a partition holds them until it heals.
"""

import asyncio
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Self, TypeVar

import uvloop

from kvrelay_common.network import split_address

T = TypeVar("T")
# "up" is toward the target, "down" is back to whoever connected.
Direction = Literal["up", "down", "both"]

_CHUNK_BYTES = 64 << 10
_CHUNKS_IN_FLIGHT = 32
# A capped link sends in slices of this length, and may make up for this much oversleeping.
_SLICE_S = 0.01


class _Lane:
    """One direction of the link. All connections share it, as they would share a cable."""

    def __init__(self) -> None:
        self.open = asyncio.Event()
        self.offered_bytes = 0
        self.heal()

    def heal(self) -> None:
        self.open.set()
        self.delay_s = self._busy_until_s = 0.0
        self.bytes_per_s: float | None = None

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        flight: asyncio.Queue[tuple[float, bytes | OSError]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._take(reader, flight))
            while True:
                due_s, chunk = await flight.get()
                if (early_s := due_s - time.monotonic()) > 0:
                    await asyncio.sleep(early_s)
                await self.open.wait()
                if isinstance(chunk, OSError):
                    raise chunk
                if not chunk:
                    if not writer.is_closing():
                        writer.write_eof()
                    return
                await self._send(chunk, writer)

    async def _take(self, reader: asyncio.StreamReader, flight: asyncio.Queue[tuple[float, bytes | OSError]]) -> None:
        """The end of a connection, orderly or not, travels like its data: a partition hides it too."""
        try:
            while chunk := await reader.read(_CHUNK_BYTES):
                self.offered_bytes += len(chunk)
                await flight.put((time.monotonic() + self.delay_s, chunk))
            await flight.put((time.monotonic() + self.delay_s, b""))
        except OSError as error:
            await flight.put((time.monotonic() + self.delay_s, error))

    async def _send(self, chunk: bytes, writer: asyncio.StreamWriter) -> None:
        while chunk:
            size = len(chunk)
            if rate := self.bytes_per_s:
                size, now_s = min(size, max(int(rate * _SLICE_S), 1)), time.monotonic()
                self._busy_until_s = max(self._busy_until_s, now_s - _SLICE_S) + size / rate
                await asyncio.sleep(max(self._busy_until_s - now_s, 0))
                await self.open.wait()
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(chunk[:size])
            chunk = chunk[size:]
            await writer.drain()


def _abort(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        with suppress(OSError):  # a linger of zero makes the close a reset
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


class Proxy:
    """Listens on `address` and forwards to `target`, on a thread of its own. A method has acted when it returns.

    `target` may be set later, as a worker's --advertise needs. While it is None, new connections are reset.
    """

    def __init__(self, target: str | None = None) -> None:
        self.target = target
        self._lanes = {"up": _Lane(), "down": _Lane()}
        self._connections: set[asyncio.Task[None]] = set()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        listening = asyncio.start_server(self._accept, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._call(self._server.close)
            self.reset()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def offered_bytes(self, direction: Direction = "both") -> int:
        """All that has entered the link so far, delivered or not."""
        return sum(lane.offered_bytes for lane in self._chosen(direction))

    def reset(self) -> int:
        """Breaks every open connection at both ends, and returns how many there were."""

        async def break_all() -> int:
            await asyncio.sleep(0)  # a task that is cancelled before it starts would not close its socket
            connections = list(self._connections)
            for connection in connections:
                connection.cancel()
            await asyncio.gather(*connections, return_exceptions=True)
            return len(connections)

        return asyncio.run_coroutine_threadsafe(break_all(), self._loop).result()

    def partition(self, direction: Direction = "both") -> None:
        """Nothing passes until `heal`. New connections are accepted, and are as silent as the old."""
        self._change(direction, lambda lane: lane.open.clear())

    def delay(self, delay_s: float, direction: Direction = "both") -> None:
        """Adds latency to each direction named. About 2 MiB of a connection can be in flight."""
        self._change(direction, lambda lane: setattr(lane, "delay_s", delay_s))

    def cap(self, bytes_per_s: float, direction: Direction = "both") -> None:
        """Limits each direction named, over all its connections together."""
        if not bytes_per_s > 0:
            raise ValueError("a cap must be above zero: use partition to stop a link")
        self._change(direction, lambda lane: setattr(lane, "bytes_per_s", bytes_per_s))

    def heal(self) -> None:
        """Ends partition, delay and cap."""
        self._change("both", _Lane.heal)

    def _chosen(self, direction: Direction) -> list[_Lane]:
        return list(self._lanes.values()) if direction == "both" else [self._lanes[direction]]

    def _change(self, direction: Direction, change: Callable[[_Lane], None]) -> None:
        self._call(lambda: list(map(change, self._chosen(direction))))

    def _call(self, function: Callable[[], T]) -> T:
        async def on_loop() -> T:
            return function()

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = self._loop.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _relay(self, near_reader: asyncio.StreamReader, near: asyncio.StreamWriter) -> None:
        ends = [near]
        try:
            if (target := self.target) is not None:
                far_reader, far = await asyncio.open_connection(*split_address(target))
                ends.append(far)
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._lanes["up"].carry(near_reader, far))
                    tasks.create_task(self._lanes["down"].carry(far_reader, near))
                while ends:
                    ends.pop().close()
        except* OSError:
            pass  # one end broke, and the other is told below
        finally:
            for end in ends:
                _abort(end)
