"""A worker's place in its cluster."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    role: str = "both"
    listen: str = "127.0.0.1:50061"
    advertise: str | None = None
    id: str | None = None
