"""The flags that several commands share. Every flag has an environment variable: --cache-ram is KVRELAY_CACHE_RAM."""

from typing import Any

import click

from kvrelay_cli.options import answers, llama
from kvrelay_cli.options.base import ADDRESS, ADDRESSES, SECONDS, SIZE, Parsed, flag, items_of, together
from kvrelay_cli.options.servers import server
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.lifecycle.window import MIN_RECENT_TOKENS
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.models import DEFAULT_MODEL

__all__ = ["ADDRESS", "ADDRESSES", "SECONDS", "SIZE", "Parsed", "flag", "server", "together"]

SIZE_FLAGS = ("cache_ram", "cache_disk")

_MODEL_HELP = "A GGUF file, or hf:org/repo[:quant] for a GGUF or Llama safetensors repository on Hugging Face."
model = flag("--model", _MODEL_HELP, default=DEFAULT_MODEL)
required_model = flag("--model", _MODEL_HELP, required=True)
as_json = flag("--json", "Print JSON.", "as_json", is_flag=True)
coordinators = flag("--grpc", "The coordinator, or several.", type=ADDRESSES, default=CoordinatorConfig.grpc)

engine = together(
    flag("--pin-role", "Take no work of the other role, unless no worker of that role is up.", is_flag=True),
    flag("--alias", "The name that clients call the model. By default, that of its file or repository."),
    flag(
        "--max-prefill",
        "The most prompt tokens that this worker evaluates, while another worker could.",
        type=click.IntRange(1, 1 << 30),
    ),
    flag("--state-group", "Workers with other quantizations of the model may hand off to those of the same group."),
    flag("--mmproj", "A projector for images: a GGUF file, hf:org/repo or none. By default, the model repository's."),
    flag("--image-max-tokens", "For models that scale with an image's size.", type=click.IntRange(1, 1 << 20)),
    flag("--speculate", "Draft tokens ahead, and check them in one step.", metavar="ngram|mtp|draft:MODEL"),
    flag("--draft-max", "The longest draft.", type=click.IntRange(1, 63), default=WorkerConfig.draft_max),
    flag(
        "--draft-min",
        "Draft this many tokens even where that does not pay.",
        type=click.IntRange(0, 63),
        default=WorkerConfig.draft_min,
    ),
    answers.flags,
    llama.flags,
    flag(
        "--cache-ram",
        "RAM for cached state; a bare number is MiB.",
        type=SIZE,
        default=f"{WorkerConfig.cache_ram >> 30}G",
    ),
    flag("--cache-dir", "A folder for cached state that survives a restart.", type=click.Path(file_okay=False)),
    flag(
        "--cache-disk", "The most that each worker keeps there.", type=SIZE, default=f"{WorkerConfig.cache_disk >> 30}G"
    ),
    flag(
        "--checkpoint-every",
        "Tokens between checkpoints, for sliding-window and recurrent models.",
        type=click.IntRange(1),
        default=WorkerConfig.checkpoint_every,
    ),
    flag(
        "--checkpoints",
        "The most checkpoints inside a prompt.",
        type=click.IntRange(0),
        default=WorkerConfig.checkpoints,
    ),
    flag("--zstd", "Compress sent state.", type=click.Choice(["auto", "on", "off"]), default=WorkerConfig.zstd),
    flag(
        "--stream-interval-ms",
        "Send tokens together, at most this often. By default 0, or 40 where the engine runs on every core.",
        type=click.IntRange(0, 1000),
    ),
    flag(
        "--hang-timeout",
        "The least time before a step counts as hung. After 30 times that, the worker exits.",
        type=click.FloatRange(0.1, 3600),
        default=WorkerConfig.hang_timeout,
    ),
)


def _window(text: str) -> int:
    if 0 != (size := int(text)) < MIN_RECENT_TOKENS:
        raise ValueError(f"it must be 0 or at least {MIN_RECENT_TOKENS}")
    return size


routing = together(
    flag("--grpc", "Where to serve gRPC.", type=ADDRESS, default=CoordinatorConfig.grpc),
    flag(
        "--route",
        "Hand off when it pays, whenever possible, or never.",
        type=click.Choice(["auto", "remote", "local"]),
        default=CoordinatorConfig.route,
    ),
    flag(
        "--max-gap-ms",
        "The longest that other requests' prompts may pause a stream.",
        type=click.IntRange(1),
        default=CoordinatorConfig.max_gap_ms,
    ),
    flag(
        "--max-queue", "Requests that may wait for a slot.", type=click.IntRange(0), default=CoordinatorConfig.max_queue
    ),
    flag(
        "--worker-wait",
        "How long a request waits while no worker is up.",
        type=SECONDS,
        default=CoordinatorConfig.worker_wait,
    ),
    flag(
        "--worker-timeout",
        "Seconds of silence after which a worker counts as frozen.",
        type=click.FloatRange(1, 3600),
        default=CoordinatorConfig.worker_timeout,
    ),
    flag(
        "--max-failures",
        "Workers that a request may lose in a row, with no new token, before it is stopped.",
        type=click.IntRange(1),
        default=CoordinatorConfig.max_failures,
    ),
    flag(
        "--window",
        "The rotating window of a request that names none, in tokens. 0 is off.",
        type=Parsed("n", _window),
        default=CoordinatorConfig.window,
    ),
    flag("--keep", "Leading tokens that a window keeps.", type=click.IntRange(0), default=CoordinatorConfig.keep),
    flag(
        "--image-hosts",
        "Hosts from which requests' images may be fetched, such as cdn.example.com,*.example.org:8443.",
        type=Parsed("host,...", lambda text: tuple(items_of(text))),
    ),
)


raw = flag("--raw", "Send the prompt as it is, without the chat template.", is_flag=True)

prompting = together(
    flag("--model", "The model's name, if the cluster serves several."),
    flag("--system", "A system message."),
    flag("--cache-salt", "Requests share cached state only if this is equal."),
)

sampling = together(
    prompting,
    flag("--max-tokens", "The longest answer. By default, until the context is full.", type=int),
    flag("--temperature", "0 is greedy. By default, 1.", type=float),
    flag("--top-k", "Keep only this many most likely tokens.", type=int),
    flag("--top-p", "Keep the most likely tokens up to this total probability.", type=float),
    flag("--min-p", "Keep tokens at least this fraction as likely as the best.", type=float),
    flag("--seed", "By default, random.", type=int),
)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that a config's own defaults apply."""
    return {name: value for name, value in values.items() if value is not None}
