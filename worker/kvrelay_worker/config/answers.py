"""The model's chat template, and its defaults for what a request leaves out."""

import dataclasses
from typing import Literal

import click

from kvrelay_common.sampling import DEFAULT_SAMPLERS
from kvrelay_common.settings import Parsed, items_of, setting, topic

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_INT32 = 2**31 - 1


def _samplers(text: str) -> tuple[str, ...]:
    names = items_of(text.replace(";", ","))
    if unknown := [name for name in names if name not in DEFAULT_SAMPLERS]:
        raise ValueError(f"there is no sampler {unknown[0]!r}: choose from {', '.join(DEFAULT_SAMPLERS)}")
    return names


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
    repeat_last_n: int | None = setting(None, "The tokens that count as recent; -1 is all.", within=(-1, MAX_INT32))
    typical_p: float | None = setting(None, "Locally typical sampling; 1 is off.", "--typical", within=(0, 1))
    top_n_sigma: float | None = setting(
        None, "Keep logits within this many standard deviations of the best.", "--top-nsigma", within=(-1, 100)
    )
    xtc_probability: float | None = setting(None, "XTC: how often it drops the likeliest tokens.", within=(0, 1))
    xtc_threshold: float | None = setting(None, "XTC: the probability from which a token is dropped.", within=(0, 1))
    dynatemp_range: float | None = setting(None, "How far the temperature follows the entropy.", within=(0, 100))
    dynatemp_exponent: float | None = setting(None, "Bends that curve.", "--dynatemp-exp", within=(0, 100))
    dry_multiplier: float | None = setting(None, "DRY: the penalty for extending a repeat; 0 is off.", within=(0, 100))
    dry_base: float | None = setting(None, "DRY: its growth with each token.", within=(1, 100))
    dry_allowed_length: int | None = setting(None, "DRY: the longest free repeat.", within=(0, MAX_INT32))
    dry_penalty_last_n: int | None = setting(None, "DRY: the tokens searched; -1 is all.", within=(-1, MAX_INT32))
    mirostat: int | None = setting(None, "The version of Mirostat to use; 0 is none.", within=(0, 2))
    mirostat_tau: float | None = setting(None, "Its target entropy.", "--mirostat-ent", within=(0, 100))
    mirostat_eta: float | None = setting(None, "Its learning rate.", "--mirostat-lr", within=(0, 100))
    samplers: tuple[str, ...] = setting(
        (), f"Those to apply, in order. By default, {';'.join(DEFAULT_SAMPLERS)}.", kind=Parsed("name;...", _samplers)
    )


# The values that each numeric default for sampling may have, also when it comes from a GGUF.
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    field.name: field.metadata["within"] for field in dataclasses.fields(SamplingConfig) if not field.metadata["kind"]
}


@topic("Chats and reasoning")
class AnswerConfig(SamplingConfig):
    chat_template: str | None = setting(
        None, "A Jinja file, Jinja text or a built-in name such as chatml, in place of the model's."
    )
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
