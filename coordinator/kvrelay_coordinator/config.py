"""A coordinator's settings. The command line's flags have the same names."""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.errors import ConfigurationError
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.security import Security

Route = Literal["auto", "remote", "local"]


@dataclass(frozen=True, kw_only=True)
class CoordinatorConfig:
    workers: tuple[str, ...] = ()
    etcd: EtcdConfig | None = None
    security: Security = field(default_factory=Security)
    grpc: str = "127.0.0.1:50051"
    http: str | None = None
    operator_grpc: str | None = None
    announce_when_ready: bool = False
    route: Route = "auto"
    max_gap_ms: int = 250
    max_queue: int = 256
    worker_wait: float = 30.0
    worker_timeout: float = 4.0
    max_failures: int = 5
    shutdown_grace: float = 2.0
    window: int = 0
    keep: int = 4
    image_hosts: tuple[str, ...] = ()

    def check(self) -> None:
        """Raises ConfigurationError if the coordinator would be open to more people than its operator meant."""
        for address in filter(None, (self.grpc, self.http)):
            self.security.check_front(address)
        if self.operator_grpc and not self.security.mutual:
            raise ConfigurationError("--operator-grpc needs mutual TLS: give --tls-dir")
