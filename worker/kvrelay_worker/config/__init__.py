"""A worker's settings. The command line's flags have the same names."""

from dataclasses import dataclass
from typing import Literal

from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.config.engine import EngineConfig
from kvrelay_worker.config.node import NodeConfig


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(NodeConfig, EngineConfig, AnswerConfig):
    model: str
    pin_role: bool = False
    max_prefill: int | None = None
    state_group: str | None = None
    alias: str | None = None
    mmproj: str | None = None
    image_max_tokens: int | None = None
    speculate: str | None = None
    draft_min: int = 0
    draft_max: int = 16
    cache_ram: int = 2 << 30
    cache_dir: str | None = None
    cache_disk: int = 16 << 30
    checkpoint_every: int = 4096
    checkpoints: int = 8
    zstd: Literal["auto", "on", "off"] = "auto"
    stream_interval_ms: int | None = None
    hang_timeout: float = 4.0
