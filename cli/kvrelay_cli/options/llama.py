"""The flags that reach llama.cpp."""

import math

import click

from kvrelay_cli.options.base import Parsed, flag, items_of, together
from kvrelay_worker.config.engine import KV_TYPES, MAX_SLOTS, EngineConfig


def _gpu_layers(text: str) -> int | None:
    if text in ("all", "-1"):
        return None
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a count of layers or 'all'")
    return min(int(text), 1 << 20)


def _shares(text: str) -> tuple[float, ...]:
    shares = tuple(map(float, items_of(text)))
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError("the shares must be zero or more, and not all zero")
    return shares


flags = together(
    flag("--threads", "Threads per worker. By default, its share of the cores.", type=click.IntRange(1, 512)),
    flag(
        "--ctx",
        "The worker's whole pool, in tokens. By default, the model's trained length, up to 16384.",
        type=click.IntRange(2, 1 << 30),
    ),
    flag("--slots", "Requests at a time.", type=click.IntRange(1, MAX_SLOTS), default=EngineConfig.slots),
    flag("--gpu-layers", "Layers on the GPU, if the build has one.", type=Parsed("n", _gpu_layers), default="all"),
    flag(
        "--device", "The GPUs to use, such as CUDA0,CUDA1.", type=Parsed("name,...", lambda text: tuple(items_of(text)))
    ),
    flag("--tensor-split", "Each GPU's share of the model, such as 3,1.", type=Parsed("share,...", _shares)),
    flag("--cache-type-k", "The type of K.", type=click.Choice(KV_TYPES), default=EngineConfig.cache_type_k),
    flag("--cache-type-v", "The type of V.", type=click.Choice(KV_TYPES), default=EngineConfig.cache_type_v),
    flag("--exact", "Give the same tokens under any load or failure, at a cost in speed.", is_flag=True),
)
