"""Starts a host's processes: it keeps one ready, and gives each worker its ports and its share of the machine."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay._child import flags
from kvrelay_cli.host.config import HostConfig
from kvrelay_cli.host.folder import Offer
from kvrelay_cli.host.ports import Ports
from kvrelay_cli.host.process import Process
from kvrelay_common.cores import usable_cores
from kvrelay_common.network import join_address, split_address
from kvrelay_common.security import Security


@dataclass(frozen=True)
class Berth:
    """What a worker has to itself while it runs."""

    id: str
    port: int
    metrics_port: int | None


class Launcher:
    """`node_flags` are those that every worker gets: its credentials and its log's. Raises as Ports does."""

    def __init__(self, config: HostConfig, host_id: str, node_flags: Mapping[str, Any]) -> None:
        self._config, self._host_id, self._node_flags = config, host_id, node_flags
        host, port = split_address(config.listen)
        first = (port and port + 1) if config.worker_port is None else config.worker_port
        self.ports = Ports(host, first, config.most_workers)
        self._metrics_ports = Ports(*split_address(config.metrics), config.most_workers) if config.metrics else None
        self._ids: set[str] = set()
        self._standby: Process | None = None

    async def keep_standby(self) -> None:
        """Raises OSError."""
        if self._standby is None:
            self._standby = await Process.start()

    async def take_process(self) -> Process:
        """Raises OSError."""
        standby, self._standby = self._standby, None
        return standby if standby and standby.is_alive else await Process.start()

    def check_credentials(self) -> None:
        """Reads the files that a new worker would, which blocks. Raises ConfigurationError."""
        Security.take(dict(self._node_flags))

    def take_berth(self, name: str) -> Berth:
        worker_id = f"{self._host_id}/{name}"
        while worker_id in self._ids:  # its predecessor is still finishing
            worker_id += "+"
        self._ids.add(worker_id)
        return Berth(worker_id, self.ports.take(), self._metrics_ports.take() if self._metrics_ports else None)

    def give_back(self, berth: Berth) -> None:
        self._ids.remove(berth.id)
        self.ports.give_back(berth.port)
        if self._metrics_ports and berth.metrics_port:
            self._metrics_ports.give_back(berth.metrics_port)

    def arguments(self, offer: Offer, berth: Berth, n_offered: int) -> list[str]:
        """The command line of `kvrelay worker`. It travels in a pipe, so it may hold secrets."""
        sharers = max(min(self._config.most_workers, n_offered), 1)
        values = {"threads": max(usable_cores() // sharers, 1), "fit_share": sharers, **offer.flags, **self._node_flags}
        values |= {"model": offer.paths[0], "alias": offer.name, "id": berth.id}
        values["listen"] = self.ports.address(berth.port)
        if self._config.advertise:
            values["advertise"] = join_address(split_address(self._config.advertise)[0], berth.port)
        if self._metrics_ports and berth.metrics_port:
            values["metrics"] = self._metrics_ports.address(berth.metrics_port)
        return flags(values)

    async def close(self) -> None:
        for ports in filter(None, [self.ports, self._metrics_ports]):
            ports.close()
        if self._standby:
            self._standby.signal(signal.SIGKILL)
            await self._standby.ending()
