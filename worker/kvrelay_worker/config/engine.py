"""The settings that reach llama.cpp."""

from dataclasses import dataclass

MAX_SLOTS = 255  # llama.cpp has 256 sequences, and one is scratch space
ALL_LAYERS = 1 << 20
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
ROPE_SCALINGS = ("none", "linear", "yarn")
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")  # in the order of llama.cpp's, from -1


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    threads: int = 1
    threads_batch: int | None = None
    ctx: int | None = None  # None: what fits. 0: the model's trained length.
    slots: int = 8
    batch_size: int | None = None
    ubatch_size: int | None = None
    flash_attn: str = "on"
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    exact: bool = False

    gpu_layers: int | None = None  # None: what fits
    device: tuple[str, ...] = ()
    tensor_split: tuple[float, ...] = ()
    cpu_moe: bool = False
    n_cpu_moe: int | None = None
    override_tensor: tuple[str, ...] = ()  # each PATTERN=BUFFER
    mmap: bool = True
    mlock: bool = False
    load_mode: str | None = None
    fit: str = "on"
    fit_ctx: int = 4096
    fit_target: int = 1024  # MiB

    rope_scaling: str | None = None
    rope_scale: float | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None

    lora: tuple[str, ...] = ()
    lora_scaled: tuple[str, ...] = ()  # each FILE:SCALE
