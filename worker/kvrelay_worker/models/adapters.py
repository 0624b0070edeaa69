"""LoRA adapters as files: which they are, by content, and what they make of a model's identity."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from kvrelay_worker.config.parsers import split_scale
from kvrelay_worker.errors import ModelError
from kvrelay_worker.models.digest import file_digest
from kvrelay_worker.models.files import read_start


@dataclass(frozen=True)
class Adapter:
    path: Path
    scale: float
    digest: str


def resolve_adapters(plain: Sequence[str], scaled: Sequence[str]) -> tuple[Adapter, ...]:
    """Checks and hashes the adapters. They are sorted, since their effects add up; a scale of 0 leaves one out."""
    adapters = []
    for name, scale in [*((name, 1.0) for name in plain), *map(split_scale, scaled)]:
        path = Path(name).expanduser()
        if not path.exists():
            raise ModelError(f"the LoRA adapter {path} does not exist")
        if path.is_dir() or not read_start(path).startswith(b"GGUF"):
            raise ModelError(f"{path} is not a GGUF adapter: convert it with llama.cpp's convert_lora_to_gguf.py")
        if scale:
            adapters.append(Adapter(path, scale, file_digest(path)))
    return tuple(sorted(adapters, key=lambda adapter: (adapter.digest, adapter.scale)))


def describe_adapters(adapters: Sequence[Adapter]) -> str:
    return " ".join(f"{adapter.digest}:{adapter.scale!r}" for adapter in adapters)


def adapted_digest(weights_digest: str, adapters: Sequence[Adapter]) -> str:
    """The identity of weights with their adapters. A request is bound to it, so it never goes on under others."""
    if not adapters:
        return weights_digest
    return blake3(f"{weights_digest} {describe_adapters(adapters)}".encode()).hexdigest()
