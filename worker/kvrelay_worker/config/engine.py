"""The settings that reach llama.cpp, under llama-server's names."""

from dataclasses import dataclass
from typing import Literal

import click

from kvrelay_common.settings import NAMES, Parsed, Repeatable, items_of, setting, topic
from kvrelay_worker.config import parsers
from kvrelay_worker.config.parsers import ALL_LAYERS as ALL_LAYERS

MAX_SLOTS = 255  # llama.cpp has 256 sequences, and one is scratch space
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
ROPE_SCALINGS = ("none", "linear", "yarn")
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")  # in the order of llama.cpp's, from -1

_MOST_TOKENS = 1 << 30
_THREADS, _BATCH, _FACTOR = (1, 512), (1, 1 << 16), (1e-4, 1e4)


@topic("Context and batches")
class ContextConfig:
    ctx: int | None = setting(
        None,
        "The worker's whole pool, in tokens; 0 is the trained length. By default, what fits: up to 16384 on a CPU.",
        "--ctx-size",
        "-c",
        within=(0, _MOST_TOKENS),
    )
    slots: int | None = setting(
        None,
        "Requests at a time. By default 8, and up to 64 on a GPU with room.",
        "--parallel",
        "-np",
        within=(1, MAX_SLOTS),
    )
    # Left out, the flag has no value, and the command shares out the cores.
    threads: int = setting(
        1, "Threads per worker. By default, its share of the cores.", "-t", within=_THREADS, default=None
    )
    threads_batch: int | None = setting(
        None, "Threads for batches of several tokens. By default, --threads.", "-tb", within=_THREADS
    )
    batch_size: int | None = setting(
        None, "The most prompt tokens in a step. By default 256, or 2048 on a GPU.", "-b", within=_BATCH
    )
    ubatch_size: int | None = setting(
        None, "The most tokens in one pass through the weights. By default, 512.", "-ub", within=_BATCH
    )
    flash_attn: str = setting("on", "Flash attention.", "-fa", kind=parsers.OnOrOff())
    cache_type_k: str = setting("f16", "The type of K.", "-ctk", kind=click.Choice(KV_TYPES))
    cache_type_v: str = setting("f16", "The type of V.", "-ctv", kind=click.Choice(KV_TYPES))
    exact: bool = setting(False, "Give the same tokens under any load or failure, at a cost in speed.")


@topic("GPUs and memory")
class OffloadConfig:
    gpu_layers: int | None = setting(
        None,
        "Layers on the GPU, if the build has one: a count, all, or auto (the default) for as many as fit.",
        "--n-gpu-layers",
        "-ngl",
        kind=Parsed("n", parsers.layer_count),
    )
    device: tuple[str, ...] = setting((), "The GPUs to use, such as CUDA0,CUDA1.", "-dev", kind=NAMES)
    split_mode: Literal["none", "layer", "row", "tensor"] = setting(
        "layer", "How several GPUs share the model. With tensor, they all work on every layer.", "-sm"
    )
    tensor_split: tuple[float, ...] = setting(
        (), "Each GPU's share of the layers, such as 3,1.", "-ts", kind=Parsed("share,...", parsers.shares)
    )
    cpu_moe: bool = setting(False, "Keep all experts on the CPU.", "-cmoe")
    n_cpu_moe: int | None = setting(
        None, "Keep the experts of this many first layers on the CPU.", "-ncmoe", within=(0, None)
    )
    override_tensor: tuple[str, ...] = setting(
        (),
        "Put the tensors whose names match a regular expression on a device. Repeatable.",
        "-ot",
        kind=Repeatable("pattern=device,...", parsers.overrides),
    )
    kv_offload: bool = setting(True, "Keep each layer's state on its GPU, and not in RAM.", "-kvo/-nkvo")
    mmap: bool = setting(True, "Map the model's file, in place of reading it.")
    mlock: bool = setting(False, "Keep the weights in RAM.")
    load_mode: str | None = setting(None, "In place of --no-mmap and --mlock.", "-lm", kind=click.Choice(LOAD_MODES))
    fit: Literal["on", "off"] = setting(
        "on", "Estimate memory before loading, and choose what was not given so that it fits.", "-fit"
    )
    fit_ctx: int = setting(
        4096, "The fewest tokens for a request that --fit may choose.", "-fitc", within=(2, _MOST_TOKENS)
    )
    fit_target: int = setting(1024, "MiB that --fit leaves free on each GPU.", "-fitt", within=(0, None))
    fit_share: int = setting(
        1, "Workers that share these GPUs: the pool grows into only that share of each.", within=(1, 128), default=None
    )


@topic("Embeddings and rerank")
class EmbeddingConfig:
    embedding: bool = setting(False, "Serve embeddings from a decoder model. An encoder needs no flag.", "--embeddings")
    reranking: bool = setting(False, "Score documents against a query.", "--rerank")
    pooling: Literal["none", "mean", "cls", "last", "rank"] | None = setting(
        None, "How the tokens' vectors become one. By default, as the model says."
    )


@topic("RoPE, where it should differ from the model's")
class RopeConfig:
    rope_scaling: str | None = setting(None, "How RoPE is scaled.", kind=click.Choice(ROPE_SCALINGS))
    rope_scale: float | None = setting(None, "Stretch the context by this factor.", within=_FACTOR)
    rope_freq_base: float | None = setting(None, "RoPE's base frequency.", within=(2, 1e12))
    rope_freq_scale: float | None = setting(None, "The inverse of --rope-scale.", within=_FACTOR)
    yarn_orig_ctx: int | None = setting(None, "YaRN: the length before scaling.", within=(1, _MOST_TOKENS))
    yarn_ext_factor: float | None = setting(None, "YaRN: the share of extrapolation.", within=(0, 1e4))
    yarn_attn_factor: float | None = setting(None, "YaRN: the scale of attention.", within=_FACTOR)
    yarn_beta_fast: float | None = setting(None, "YaRN: the low correction dimension.", within=_FACTOR)
    yarn_beta_slow: float | None = setting(None, "YaRN: the high correction dimension.", within=_FACTOR)


@topic("The model")
class AdapterConfig:
    lora: tuple[str, ...] = setting(
        (), "A LoRA adapter in GGUF, for every request. Repeatable.", kind=Repeatable("file,...", items_of)
    )
    lora_scaled: tuple[str, ...] = setting(
        (), "The same, with a scale.", kind=Repeatable("file:scale,...", parsers.scaled_files)
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig(ContextConfig, OffloadConfig, EmbeddingConfig, RopeConfig, AdapterConfig):
    """All that loading a model needs to be told."""
