"""Models as /v1/models lists them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kvrelay.v1 import inference_pb2 as pb


def listing(models: Sequence[pb.Model], created: int) -> dict[str, Any]:
    """OpenAI's list, and beside it the short one from which llama-server's clients learn what a model can do."""
    short = [{"name": model.name, "model": model.name, "capabilities": _capabilities(model)} for model in models]
    return {
        "object": "list",
        "data": [describe(model, created) for model in models],
        "has_more": False,
        "models": short,
    }


def _capabilities(model: pb.Model) -> list[str]:
    task = "rerank" if model.pooling == "rank" else "embedding" if model.pooling else "completion"
    return [task, "multimodal"] if model.takes_images else [task]


def _status(model: pb.Model) -> dict[str, Any]:
    """Its `args` are empty, since a worker's command line names paths."""
    status: dict[str, Any] = {"value": model.status, "args": []}
    if model.status == "loading":
        status["load_progress"] = round(model.load_progress, 3)
    elif model.failure and model.status == "unloaded":
        status |= {"failed": True, "exit_code": model.exit_code, "reason": model.failure}
    return status


def describe(model: pb.Model, created: int) -> dict[str, Any]:
    context_tokens = model.context_tokens or None  # unknown until it has been loaded
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "kvrelay",
        "aliases": list(model.aliases),
        # OpenAI has no field for the context, so clients look for vLLM's, OpenRouter's or llama-server's.
        "max_model_len": context_tokens,
        "context_length": context_tokens,
        # Anthropic's clients ask the same route.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "max_input_tokens": context_tokens,
        # As llama-server's router has them.
        "status": _status(model),
        "architecture": {
            "input_modalities": ["text", "image"] if model.takes_images else ["text"],
            "output_modalities": ["text"],
        },
        "meta": {
            "n_ctx": context_tokens,
            "n_vocab": model.n_vocab,
            "architecture": model.architecture,
            "workers": model.workers,
            **({"n_embd": model.dimensions} if model.dimensions else {}),
        },
    }
