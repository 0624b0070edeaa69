"""A worker's place in its cluster."""

from dataclasses import dataclass, field

from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.security import Security


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    role: str = "both"
    listen: str = "127.0.0.1:50061"
    advertise: str | None = None
    metrics: str | None = None
    id: str | None = None
    etcd: EtcdConfig | None = None
    security: Security = field(default_factory=Security)
