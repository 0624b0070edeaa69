"""A model in the Hugging Face layout, local or remote. A file is fetched only when it is asked for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import cache, files

# Raise it with any change to the bytes that a conversion writes.
CONVERTER_VERSION = 2
QUANT = "Q8_0"

# All that a conversion may read besides the weights.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    label: str
    filenames: frozenset[str]
    fetch: Callable[[str], Path]

    @property
    def has_weights(self) -> bool:
        return _WEIGHTS in self.filenames or _INDEX in self.filenames

    def path(self, filename: str) -> Path:
        if filename not in self.filenames:
            raise self.damaged(f"{filename} is missing")
        path = self.fetch(filename)
        files.read_start(path)
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        if filename not in self.filenames:
            return {}
        try:
            content = json.loads(self.path(filename).read_bytes())
        except ValueError as error:
            raise self.damaged(f"{filename} is not JSON ({error})") from error
        if not isinstance(content, dict):
            raise self.damaged(f"{filename} is not a JSON object")
        return content

    def config(self) -> dict[str, Any]:
        """Refuses any model but an unquantized Llama."""
        self.path("config.json")
        config = self.read_json("config.json")
        names = config.get("architectures") or [config.get("model_type", "unnamed")]
        architecture = names[0] if isinstance(names, list) else names
        if architecture not in ("LlamaForCausalLM", "LLaMAForCausalLM", "llama"):
            raise self.unsupported(f"the {architecture} architecture (only LlamaForCausalLM converts)")
        if config.get("quantization_config"):
            raise self.unsupported("weights that are already quantized")
        return config

    def shard_names(self) -> list[str]:
        if _WEIGHTS in self.filenames:
            return [_WEIGHTS]
        weight_map = self.read_json(_INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise self.damaged(f"{_INDEX} has no weight_map")
        return sorted(set(map(str, weight_map.values())))

    def converted(self, origin: str, revision: str) -> Path:
        """The model as a GGUF file in the cache. `revision` must change whenever its content does."""

        def build(target: Path) -> None:
            # Imported late: a warm start needs neither gguf nor numpy.
            from kvrelay_worker.models.convert import writer as convert

            convert.write_gguf(self, target)

        filename = f"{revision}-v{CONVERTER_VERSION}-{QUANT}.gguf"
        return cache.build_once(cache.home() / "models" / origin / filename, build)

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"cannot convert {self.label}, which has {what}: "
            "use a GGUF repository of the model, or llama.cpp's convert_hf_to_gguf.py"
        )

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"cannot convert {self.label}: {what}; get a complete copy of the model, or a GGUF of it")
