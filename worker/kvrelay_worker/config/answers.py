"""The model's chat template, and its defaults for what a request leaves out."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AnswerConfig:
    chat_template: str | None = None
