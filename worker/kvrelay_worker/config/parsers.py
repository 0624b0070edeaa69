"""Reads the values of llama-server's flags that have a syntax of their own. Each reader raises ValueError."""

import math
import re

import click

from kvrelay_common.settings import items_of

ALL_LAYERS = 1 << 20
_MAX_LORA_SCALE = 1000


def layer_count(text: str) -> int | None:
    """Reads --gpu-layers. None stands for as many as fit."""
    if text in ("auto", "-1"):
        return None
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{text!r} is not a count of layers, 'auto' or 'all'")
    return ALL_LAYERS if text == "all" else min(int(text), ALL_LAYERS)


def shares(text: str) -> tuple[float, ...]:
    """Reads --tensor-split."""
    values = tuple(map(float, items_of(text.replace("/", ","))))
    if not all(0 <= share < 1e30 for share in values) or max(values) < 1e-30:
        raise ValueError("the shares must be zero or more, and not all zero")
    return values


def overrides(text: str) -> list[str]:
    """Reads the PATTERN=DEVICE rules of --override-tensor."""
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


def split_scale(text: str) -> tuple[str, float]:
    """Reads one FILE:SCALE."""
    name, _, number = text.rpartition(":")
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not name or not abs(scale) <= _MAX_LORA_SCALE:
        raise ValueError(
            f"{text!r} is not FILE:SCALE, such as style.gguf:0.5, with a scale of at most {_MAX_LORA_SCALE}"
        )
    return name, scale


def scaled_files(text: str) -> list[str]:
    """Checks the items of --lora-scaled."""
    return [item for item in items_of(text) if split_scale(item)]


class OnOrOff(click.Choice):  # type: ignore[type-arg]  # generic only in newer versions of click
    """The values of --flash-attn, with the reason why llama-server's third is missing."""

    def __init__(self) -> None:
        super().__init__(["on", "off"])

    def get_invalid_choice_message(self, value: object, ctx: click.Context | None) -> str:
        return f"{value!r} is not 'on' or 'off'. There is no 'auto': both sides of a handoff must agree."
