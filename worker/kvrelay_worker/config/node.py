"""A worker's place in its cluster, and the work that it takes."""

from dataclasses import field

import click

from kvrelay.errors import ConfigurationError
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.network import is_wildcard, split_address
from kvrelay_common.security import Security
from kvrelay_common.settings import ADDRESS, setting, topic


@topic("This worker")
class NodeConfig:
    role: str = setting("both", "What the worker is for.", kind=click.Choice(["prefill", "decode", "both"]))
    listen: str = setting("127.0.0.1:50061", "Where to serve.", kind=ADDRESS)
    advertise: str | None = setting(
        None,
        "Where other workers send state to, and what etcd lists. By default, the address that the coordinator uses.",
        kind=ADDRESS,
    )
    id: str | None = setting(None, "The worker's name in traces and status. By default, its host name and port.")
    metrics: str | None = setting(
        None, "Where to serve /metrics, /health and /ready. By default, nowhere.", kind=ADDRESS
    )
    etcd: EtcdConfig | None = None
    security: Security = field(default_factory=Security)

    def check_addresses(self) -> None:
        """Raises ConfigurationError for an address that would be unprotected, or that nobody could call."""
        self.security.check_worker(self.listen)
        if self.metrics:
            self.security.check_metrics(self.metrics)
        if self.advertise and (is_wildcard(self.advertise) or not split_address(self.advertise)[1]):
            raise ConfigurationError(f"--advertise {self.advertise} is not an address that another host can call")


@topic("Scheduling")
class WorkConfig:
    pin_role: bool = setting(False, "Take no work of the other role, unless no worker of that role is up.")
    max_prefill: int | None = setting(
        None, "The most prompt tokens that a worker evaluates, while another worker could.", within=(1, 1 << 30)
    )
    stream_interval_ms: int | None = setting(
        None,
        "Send tokens together, at most this often. By default 0, or 40 where the engine runs on every core.",
        within=(0, 1000),
    )
    hang_timeout: float = setting(
        4.0, "The least time before a step counts as hung. After 30 times that, the worker exits.", within=(0.1, 3600)
    )
