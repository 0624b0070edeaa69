"""The settings that reach llama.cpp."""

from dataclasses import dataclass

MAX_SLOTS = 255  # llama.cpp has 256 sequences, and one is scratch space
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    threads: int = 1
    ctx: int | None = None
    slots: int = 8
    gpu_layers: int | None = None
    device: tuple[str, ...] = ()
    tensor_split: tuple[float, ...] = ()
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    exact: bool = False
