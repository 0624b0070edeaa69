"""The flags for the model's chat template and its defaults."""

from typing import Any

import click

from kvrelay_cli.options.base import Decorator, flag, together
from kvrelay_worker.config.answers import EFFORTS, MAX_INT32, SAMPLING_RANGES, AnswerConfig


def _sampling(name: str, *aliases: str, in_gguf: bool = True) -> Decorator[Any]:
    low, high = SAMPLING_RANGES[name]
    kind = click.IntRange(int(low), int(high)) if name == "top_k" else click.FloatRange(low, high)
    help = "For requests that set none." + " By default, the GGUF's, if it has one." * in_gguf
    return flag("--" + name.replace("_", "-"), help, *aliases, name, type=kind)


flags = together(
    flag("--chat-template", "A Jinja file to use in place of the model's.", type=click.Path()),
    flag("--chat-template-kwargs", "A JSON object of variables for the template. A request's own go over them."),
    flag(
        "--reasoning",
        "Whether the model reasons, for requests that do not say. auto leaves it to the template.",
        type=click.Choice(["auto", "on", "off"]),
        default=AnswerConfig.reasoning,
    ),
    flag("--reasoning-effort", "For requests that set none.", type=click.Choice(["default", *EFFORTS])),
    flag(
        "--reasoning-budget",
        "The most tokens of reasoning, for requests that set none. -1 is no limit.",
        type=click.IntRange(-1, MAX_INT32),
        default=AnswerConfig.reasoning_budget,
    ),
    flag("--reasoning-budget-message", "The last words of reasoning that runs out of its budget."),
    _sampling("temp", "--temperature"),
    _sampling("top_k"),
    _sampling("top_p"),
    _sampling("min_p"),
    _sampling("presence_penalty", in_gguf=False),
    _sampling("frequency_penalty", in_gguf=False),
    _sampling("repeat_penalty"),
)
