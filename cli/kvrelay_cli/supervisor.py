"""Runs a coordinator and its workers as child processes, and starts again those that die."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from kvrelay._child import Child, environment, flags
from kvrelay._credentials import Credentials
from kvrelay.errors import ClusterStartError
from kvrelay_common import hangups

log = logging.getLogger(__name__)

_POLL_S = 0.05
_FIRST_RESTART_S = 0.1
_MAX_RESTART_S = 30.0
_STEADY_S = 10.0


class Server:
    """One child process, with the flags that start it."""

    def __init__(self, name: str, command: str, options: Mapping[str, Any]) -> None:
        self.name, self._command, self.options = name, command, dict(options)
        secrets = {option: self.options.pop(option, None) for option in ("api_key", "cluster_token")}
        self._environment = environment() | Credentials(**secrets).environment()
        self._delay_s = _FIRST_RESTART_S
        self._restart_at_s: float | None = None
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "kvrelay_cli", self._command, "--supervised", *flags(self.options)]
        with hangups.held():
            self.child, self._started_s = Child(command, env=self._environment), time.monotonic()

    def learn_addresses(self, timeout_s: float | None = None) -> dict[str, str]:
        """Waits for the addresses that it announces, and keeps them for a restart. Raises TimeoutError."""
        if (addresses := self.child.addresses(timeout_s)) is None:
            raise ClusterStartError(f"{self.name} could not start")
        self.options |= addresses
        return addresses

    def keep_alive(self) -> None:
        """Starts it again if it has died, after a delay that doubles while it keeps dying."""
        status, now_s = self.child.process.poll(), time.monotonic()
        if status is None:
            return
        if self._restart_at_s is None:
            steady = now_s - self._started_s > _STEADY_S
            self._delay_s = _FIRST_RESTART_S if steady else min(2 * self._delay_s, _MAX_RESTART_S)
            self._restart_at_s = now_s + self._delay_s
            log.warning("%s exited with status %d: starting it again in %.1f s", self.name, status, self._delay_s)
        elif now_s >= self._restart_at_s:
            self.child.stop()
            self._restart_at_s = None
            self._start()


class Supervisor:
    """Owns the servers that it starts, and stops them when its `with` block ends."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self.servers: list[Server] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The coordinator first, which gives running streams a moment to finish on their workers.
        coordinators = [server for server in self.servers if server.name == "coordinator"]
        for group in (coordinators, self.servers):
            for server in group:
                server.child.ask_to_stop()
            for server in group:
                server.child.stop()

    def start(
        self, workers: Mapping[str, Mapping[str, Any]], coordinator: Mapping[str, Any], command: str = "worker"
    ) -> dict[str, str] | None:
        """Returns the coordinator's addresses once every worker is ready, or None if told to stop before.

        With the `command` "host", the workers are hosts.
        """
        for name, options in workers.items():
            self.servers.append(Server(name, command, {**options, "id": name, "listen": "127.0.0.1:0"}))
        listening = [server.learn_addresses()["listen"] for server in self.servers]
        options = {**coordinator, "workers": listening, "announce_when_ready": True}
        self.servers.append(Server("coordinator", "coordinator", options))
        while not self._stop.is_set():
            for server in self.servers:
                if server.child.process.poll() is not None:
                    raise ClusterStartError(f"{server.name} could not start")
            with suppress(TimeoutError):
                return self.servers[-1].learn_addresses(_POLL_S)
        return None

    def run(self) -> None:
        """Keeps the servers alive until told to stop."""
        with hangups.listening(self._pass_hangup_on):
            while not self._stop.wait(_POLL_S):
                for server in self.servers:
                    server.keep_alive()

    def _pass_hangup_on(self) -> None:
        for server in self.servers:
            server.child.process.send_signal(signal.SIGHUP)
