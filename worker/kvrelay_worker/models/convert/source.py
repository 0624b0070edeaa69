"""A model in the Hugging Face layout, local or remote. A file is fetched only when it is asked for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_worker.errors import ModelError
from kvrelay_worker.models import files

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
class SourceModel:
    """A safetensors model to convert. `label` names it in errors, and `fetch` gives the path of one of its files."""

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
        """The object in a JSON file, or an empty one if the model has no such file."""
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
        """Reads config.json, and refuses any model but an unquantized Llama."""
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

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"cannot convert {self.label}, which has {what}: "
            "use a GGUF repository of the model, or llama.cpp's convert_hf_to_gguf.py"
        )

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"cannot convert {self.label}: {what}; get a complete copy of the model, or a GGUF of it")
