"""A coordinator's settings. The command line's flags have the same names."""

from dataclasses import dataclass
from typing import Literal

Route = Literal["auto", "remote", "local"]


@dataclass(frozen=True, kw_only=True)
class CoordinatorConfig:
    workers: tuple[str, ...]
    grpc: str = "127.0.0.1:50051"
    http: str | None = None
    route: Route = "auto"
    max_gap_ms: int = 250
    max_queue: int = 256
    worker_wait: float = 30.0
    worker_timeout: float = 4.0
    max_failures: int = 5
    window: int = 0
    keep: int = 0
    image_hosts: tuple[str, ...] = ()
