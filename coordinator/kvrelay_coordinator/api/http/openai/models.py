"""Models as /v1/models lists them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kvrelay.v1 import inference_pb2 as pb


def find(models: Sequence[pb.Model], name: str) -> pb.Model | None:
    """A cluster with one model answers to any name."""
    return next((model for model in models if model.name == name or len(models) == 1), None)


def describe(model: pb.Model, created: int) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "kvrelay",
        # OpenAI has no field for the context, so clients look for vLLM's, OpenRouter's or llama-server's.
        "max_model_len": model.context_tokens,
        "context_length": model.context_tokens,
        # Anthropic's clients ask the same route.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "max_input_tokens": model.context_tokens,
        "meta": {
            "n_ctx": model.context_tokens,
            "n_vocab": model.n_vocab,
            "architecture": model.architecture,
            "workers": model.workers,
        },
    }
