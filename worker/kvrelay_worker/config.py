"""A worker's settings. The command line's flags have the same names."""

from dataclasses import dataclass
from typing import Literal

MAX_SLOTS = 255  # llama.cpp has 256 sequences, and one is scratch space
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    model: str
    role: str = "both"
    pin_role: bool = False
    listen: str = "127.0.0.1:50061"
    advertise: str | None = None
    id: str | None = None
    alias: str | None = None
    chat_template: str | None = None
    threads: int = 1
    ctx: int | None = None
    slots: int = 8
    gpu_layers: int | None = None
    device: tuple[str, ...] = ()
    tensor_split: tuple[float, ...] = ()
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    exact: bool = False
    cache_ram: int = 2 << 30
    cache_dir: str | None = None
    cache_disk: int = 16 << 30
    checkpoint_every: int = 4096
    checkpoints: int = 8
    zstd: Literal["auto", "on", "off"] = "auto"
    stream_interval_ms: int = 0
    hang_timeout: float = 4.0
