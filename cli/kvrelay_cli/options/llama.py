"""The flags that reach llama.cpp, under llama-server's names."""

import re

import click

from kvrelay_cli.options.base import Parsed, flag, items_of, repeatable, together
from kvrelay_worker.config.engine import ALL_LAYERS, KV_TYPES, LOAD_MODES, MAX_SLOTS, ROPE_SCALINGS, EngineConfig
from kvrelay_worker.models.adapters import split_scale

_THREADS = click.IntRange(1, 512)
_MOST_TOKENS = 1 << 30
_BATCH = click.IntRange(1, 1 << 16)


def _gpu_layers(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{text!r} is not a count of layers, 'auto' or 'all'")
    return ALL_LAYERS if text == "all" else min(int(text), ALL_LAYERS)


def _shares(text: str) -> tuple[float, ...]:
    shares = tuple(map(float, items_of(text.replace("/", ","))))
    if not all(0 <= share < 1e30 for share in shares) or max(shares) < 1e-30:
        raise ValueError("the shares must be zero or more, and not all zero")
    return shares


def _overrides(text: str) -> list[str]:
    # A pattern may hold commas, as in {1,2}, so a rule ends only after its device.
    rule = r"\s*(.+?)=(\w+)\s*(?:,|$)"
    rules = re.findall(rule, text)
    if not rules or re.sub(rule, "", text):
        raise ValueError(f"{text!r} is not PATTERN=DEVICE, such as 'ffn_.*_exps=CPU'")
    for pattern, _ in rules:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return [f"{pattern}={device}" for pattern, device in rules]


def _scaled_files(text: str) -> list[str]:
    return [item for item in items_of(text) if split_scale(item)]


class _OnOff(click.Choice):  # type: ignore[type-arg]  # generic only in newer versions of click
    def __init__(self) -> None:
        super().__init__(["on", "off"])

    def get_invalid_choice_message(self, value: object, ctx: click.Context | None) -> str:
        return f"{value!r} is not 'on' or 'off'. There is no 'auto': both sides of a handoff must agree."


def _number(low: float, high: float) -> Parsed:
    """click's FloatRange lets NaN through."""

    def parse(text: str) -> float:
        if not low <= (number := float(text)) <= high:
            raise ValueError(f"{text} is not between {low:g} and {high:g}")
        return number

    return Parsed("number", parse)


_context = together(
    flag("--threads", "Threads per worker. By default, its share of the cores.", "-t", type=_THREADS),
    flag("--threads-batch", "Threads for batches of several tokens. By default, --threads.", "-tb", type=_THREADS),
    flag(
        "--ctx",
        "The worker's whole pool, in tokens; 0 is the model's trained length. By default, what fits, up to 16384.",
        "--ctx-size",
        "-c",
        type=click.IntRange(0, _MOST_TOKENS),
    ),
    flag(
        "--slots",
        "Requests at a time.",
        "--parallel",
        "-np",
        type=click.IntRange(1, MAX_SLOTS),
        default=EngineConfig.slots,
    ),
    flag("--batch-size", "The most prompt tokens in a step. By default 256, or 2048 on a GPU.", "-b", type=_BATCH),
    flag("--ubatch-size", "The most tokens in one pass through the weights. By default, 512.", "-ub", type=_BATCH),
    flag("--flash-attn", "Flash attention.", "-fa", type=_OnOff(), default=EngineConfig.flash_attn),
    flag("--cache-type-k", "The type of K.", "-ctk", type=click.Choice(KV_TYPES), default=EngineConfig.cache_type_k),
    flag("--cache-type-v", "The type of V.", "-ctv", type=click.Choice(KV_TYPES), default=EngineConfig.cache_type_v),
    flag("--exact", "Give the same tokens under any load or failure, at a cost in speed.", is_flag=True),
)

_placement = together(
    flag(
        "--gpu-layers",
        "Layers on the GPU, if the build has one: a count, all, or auto for as many as fit.",
        "--n-gpu-layers",
        "-ngl",
        type=Parsed("n", _gpu_layers),
        default="auto",
    ),
    flag(
        "--device",
        "The GPUs to use, such as CUDA0,CUDA1.",
        "-dev",
        type=Parsed("name,...", lambda text: tuple(items_of(text))),
    ),
    flag("--tensor-split", "Each GPU's share of the layers, such as 3,1.", "-ts", type=Parsed("share,...", _shares)),
    flag("--cpu-moe", "Keep all experts on the CPU.", "-cmoe", is_flag=True),
    flag("--n-cpu-moe", "Keep the experts of this many first layers on the CPU.", "-ncmoe", type=click.IntRange(0)),
    repeatable(
        "--override-tensor",
        "Put the tensors whose names match a regular expression on a device. Repeatable.",
        "-ot",
        metavar="pattern=device,...",
        parse=_overrides,
    ),
    flag("--mmap", "Map the model's file, in place of reading it.", is_flag=True, default=EngineConfig.mmap),
    flag("--mlock", "Keep the weights in RAM.", is_flag=True),
    flag("--load-mode", "In place of --no-mmap and --mlock.", "-lm", type=click.Choice(LOAD_MODES)),
    flag(
        "--fit",
        "Estimate memory before loading, and choose what was not given so that it fits.",
        "-fit",
        type=click.Choice(["on", "off"]),
        default=EngineConfig.fit,
    ),
    flag(
        "--fit-ctx",
        "The fewest tokens for a request that --fit may choose.",
        "-fitc",
        type=click.IntRange(2, _MOST_TOKENS),
        default=EngineConfig.fit_ctx,
    ),
    flag(
        "--fit-target",
        "MiB that --fit leaves free on each GPU.",
        "-fitt",
        type=click.IntRange(0),
        default=EngineConfig.fit_target,
    ),
)

_FACTOR = _number(1e-4, 1e4)

_rope = together(
    flag("--rope-scaling", "How RoPE is scaled. By default, as the model says.", type=click.Choice(ROPE_SCALINGS)),
    flag("--rope-scale", "Stretch the context by this factor.", type=_FACTOR),
    flag("--rope-freq-base", "RoPE's base frequency.", type=_number(2, 1e12)),
    flag("--rope-freq-scale", "The inverse of --rope-scale.", type=_FACTOR),
    flag("--yarn-orig-ctx", "YaRN: the length before scaling.", type=click.IntRange(1, _MOST_TOKENS)),
    flag("--yarn-ext-factor", "YaRN: the share of extrapolation.", type=_number(0, 1e4)),
    flag("--yarn-attn-factor", "YaRN: the scale of attention.", type=_FACTOR),
    flag("--yarn-beta-fast", "YaRN: the low correction dimension.", type=_FACTOR),
    flag("--yarn-beta-slow", "YaRN: the high correction dimension.", type=_FACTOR),
)

adapters = together(
    repeatable("--lora", "A LoRA adapter in GGUF, for every request. Repeatable.", metavar="file,...", parse=items_of),
    repeatable("--lora-scaled", "The same, with a scale.", metavar="file:scale,...", parse=_scaled_files),
)

flags = together(_context, _placement, _rope, adapters)
