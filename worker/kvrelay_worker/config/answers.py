"""The model's chat template, and its defaults for what a request leaves out."""

import dataclasses
from typing import Literal

import click

from kvrelay_common.settings import setting, topic

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_INT32 = 2**31 - 1


@topic("Sampling, for requests that set none")
class SamplingConfig:
    temp: float | None = setting(None, "0 is greedy. By default, the GGUF's or 1.", "--temperature", within=(0, 100))
    top_k: int | None = setting(None, "Keep this many likeliest tokens. By default, the GGUF's.", within=(0, MAX_INT32))
    top_p: float | None = setting(None, "Keep this much total probability. By default, the GGUF's.", within=(0, 1))
    min_p: float | None = setting(
        None, "Keep tokens at least this fraction as likely as the best. By default, the GGUF's.", within=(0, 1)
    )
    presence_penalty: float | None = setting(None, "Lowers the logit of a token that was used.", within=(-2, 2))
    frequency_penalty: float | None = setting(None, "Lowers it again for each use.", within=(-2, 2))
    repeat_penalty: float | None = setting(
        None, "Scales down the logits of recent tokens. By default, the GGUF's.", within=(0.01, 100)
    )


# The values that each default for sampling may have, also when it comes from a GGUF.
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    field.name: field.metadata["within"] for field in dataclasses.fields(SamplingConfig)
}


@topic("Chats and reasoning")
class AnswerConfig(SamplingConfig):
    chat_template: str | None = setting(None, "A Jinja file to use in place of the model's.", kind=click.Path())
    chat_template_kwargs: str | None = setting(
        None, "A JSON object of variables for the template. A request's own go over them."
    )
    reasoning: Literal["auto", "on", "off"] = setting(
        "auto", "Whether the model reasons, for requests that do not say. auto leaves it to the template."
    )
    reasoning_effort: str | None = setting(
        None, "For requests that set none.", kind=click.Choice(["default", *EFFORTS])
    )
    reasoning_budget: int = setting(
        -1, "The most tokens of reasoning, for requests that set none. -1 is no limit.", within=(-1, MAX_INT32)
    )
    reasoning_budget_message: str = setting("", "The last words of reasoning that runs out of its budget.")
