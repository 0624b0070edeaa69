"""The ports of a host's workers: a fixed range, so that a firewall can be told of it."""

import socket
from collections import deque
from contextlib import suppress

from kvrelay.errors import ConfigurationError
from kvrelay_common.network import bind, join_address


class Ports:
    """`count` ports from `first` on, or with 0 any free ones. Raises ConfigurationError or ListenError.

    A port that is not lent out stays bound, or one of the machine's outgoing connections might come to hold it.
    """

    def __init__(self, host: str, first: int, count: int) -> None:
        if first + count - 1 > 65535:
            raise ConfigurationError(f"{join_address(host, first)} leaves no room for the ports of {count} workers")
        self._host = host
        self._family = socket.AF_INET
        self._targets: dict[int, tuple[object, ...]] = {}
        self._bound: dict[int, socket.socket] = {}
        self._free: deque[int] = deque()
        for index in range(count):
            with bind(join_address(host, first and first + index)) as trial:
                self._family, target = trial.family, trial.getsockname()
            self._targets[target[1]] = target
            self.give_back(target[1])

    def __str__(self) -> str:
        return ", ".join(map(str, self._targets))

    def address(self, port: int) -> str:
        return join_address(self._host, port)

    def take(self) -> int:
        """The port that has been free for longest."""
        port = self._free.popleft()
        self._bound.pop(port).close()
        return port

    def give_back(self, port: int) -> None:
        holder = self._bound[port] = socket.socket(self._family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):  # the worker that is given it will say so
            holder.bind(self._targets[port])
        self._free.append(port)

    def close(self) -> None:
        for holder in self._bound.values():
            holder.close()
