"""The model's chat template, and its defaults for what a request leaves out."""

from dataclasses import dataclass
from typing import Literal

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_INT32 = 2**31 - 1
# The values that each default for sampling may have.
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temp": (0, 100),
    "top_k": (0, MAX_INT32),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repeat_penalty": (0.01, 100),
}


@dataclass(frozen=True, kw_only=True)
class AnswerConfig:
    chat_template: str | None = None
    # A JSON object.
    chat_template_kwargs: str | None = None
    reasoning: Literal["auto", "on", "off"] = "auto"
    reasoning_effort: str | None = None
    reasoning_budget: int = -1
    reasoning_budget_message: str = ""
    # None: what the GGUF recommends, if anything.
    temp: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
