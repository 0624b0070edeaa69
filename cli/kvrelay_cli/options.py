"""The flags that several commands share. Every flag has an environment variable: --cache-ram is KVRELAY_CACHE_RAM."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from kvrelay_common.network import split_address
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_worker.config import KV_TYPES, MAX_SLOTS, WorkerConfig
from kvrelay_worker.models import DEFAULT_MODEL

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[F], F]


def flag(name: str, help: str, *declarations: str, **settings: Any) -> Decorator[Any]:
    variable = "KVRELAY_" + name.removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", True)
    return click.option(name, *declarations, envvar=variable, show_envvar=True, help=help, **settings)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer versions of click
    """A value that `parse` reads, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _address(text: str) -> str:
    split_address(text)
    return text


def _items(text: str) -> list[str]:
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise ValueError("the list is empty")
    return items


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(?:i?b)?|(b))?", text, re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a size such as 512M or 8G")
    unit = (match[2] or match[3] or "m").lower()
    return int(float(match[1]) * 1024 ** "bkmgt".index(unit))


def _gpu_layers(text: str) -> int | None:
    if text in ("all", "-1"):
        return None
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a count of layers or 'all'")
    return min(int(text), 1 << 20)


def _shares(text: str) -> tuple[float, ...]:
    shares = tuple(map(float, _items(text)))
    if not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise ValueError("the shares must be zero or more, and not all zero")
    return shares


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text!r} is not a time in seconds")
    return float(text)


ADDRESS = Parsed("host:port", _address)
ADDRESSES = Parsed("host:port,...", lambda text: tuple(dict.fromkeys(map(_address, _items(text)))))
SIZE = Parsed("size", _size)
SIZE_FLAGS = ("cache_ram", "cache_disk")
SECONDS = Parsed("seconds", _seconds)

_MODEL_HELP = "A GGUF file, or hf:org/repo[:quant] for a GGUF or Llama safetensors repository on Hugging Face."
model = flag("--model", _MODEL_HELP, default=DEFAULT_MODEL)
required_model = flag("--model", _MODEL_HELP, required=True)
as_json = flag("--json", "Print JSON.", "as_json", is_flag=True)
coordinators = flag("--grpc", "The coordinator, or several.", type=ADDRESSES, default=CoordinatorConfig.grpc)

server = together(
    flag("--log-level", "The least that is logged.", type=click.Choice(["debug", "info", "warning"]), default="info"),
    click.option("--supervised", is_flag=True, hidden=True),
)

engine = together(
    flag("--pin-role", "Take no work of the other role, unless no worker of that role is up.", is_flag=True),
    flag("--alias", "The name that clients call the model. By default, that of its file or repository."),
    flag("--chat-template", "A Jinja file to use in place of the model's.", type=click.Path()),
    flag("--threads", "Threads per worker. By default, its share of the cores.", type=click.IntRange(1, 512)),
    flag(
        "--ctx",
        "The worker's whole pool, in tokens. By default, the model's trained length, up to 16384.",
        type=click.IntRange(2, 1 << 30),
    ),
    flag("--slots", "Requests at a time.", type=click.IntRange(1, MAX_SLOTS), default=WorkerConfig.slots),
    flag("--gpu-layers", "Layers on the GPU, if the build has one.", type=Parsed("n", _gpu_layers), default="all"),
    flag(
        "--device", "The GPUs to use, such as CUDA0,CUDA1.", type=Parsed("name,...", lambda text: tuple(_items(text)))
    ),
    flag("--tensor-split", "Each GPU's share of the model, such as 3,1.", type=Parsed("share,...", _shares)),
    flag("--cache-type-k", "The type of K.", type=click.Choice(KV_TYPES), default=WorkerConfig.cache_type_k),
    flag("--cache-type-v", "The type of V.", type=click.Choice(KV_TYPES), default=WorkerConfig.cache_type_v),
    flag("--exact", "Give the same tokens under any load or failure, at a cost in speed.", is_flag=True),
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
        "Send tokens together, at most this often. It saves CPU time where the engine has every core.",
        type=click.IntRange(0, 1000),
        default=WorkerConfig.stream_interval_ms,
    ),
    flag(
        "--hang-timeout",
        "The least time before a step counts as hung. After 30 times that, the worker exits.",
        type=click.FloatRange(0.1, 3600),
        default=WorkerConfig.hang_timeout,
    ),
)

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
