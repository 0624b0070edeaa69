"""Makes a worker's Prompter from its settings."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_worker.config.answers import SAMPLING_RANGES, AnswerConfig
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts.conversation import read_kwargs
from kvrelay_worker.prompts.defaults import Defaults
from kvrelay_worker.prompts.prompter import Prompter

log = logging.getLogger(__name__)

# The key under general.sampling for each setting.
_IN_GGUF = {"temp": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repeat_penalty": "penalty_repeat"}


def prompter_maker(config: AnswerConfig) -> Callable[[Weights], Prompter]:
    """Raises ModelError for what is wrong with the settings, before any time goes into loading a model."""
    try:
        template = Path(config.chat_template).read_text(encoding="utf-8-sig") if config.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read --chat-template {config.chat_template}: {error}") from None
    defaults = _defaults(config)

    def make(weights: Weights) -> Prompter:
        sampling = _recommended(weights)
        sampling.MergeFrom(defaults.sampling)
        if fields := sampling.ListFields():
            log.info("sampling defaults: %s", ", ".join(f"{field.name} {value:g}" for field, value in fields))
        return Prompter(weights.vocabulary, template, dataclasses.replace(defaults, sampling=sampling))

    return make


def _defaults(config: AnswerConfig) -> Defaults:
    sampling = pb.Sampling()
    for name in SAMPLING_RANGES:
        if (value := getattr(config, name)) is not None:
            try:
                _set(sampling, name, value)
            except ValueError as error:
                raise ModelError(f"--{name.replace('_', '-')}: {error}") from None
    try:
        variables = read_kwargs(config.chat_template_kwargs or "", "--chat-template-kwargs")
    except InvalidRequestError as error:
        raise ModelError(error.message) from None
    effort = "" if config.reasoning_effort in (None, "default") else str(config.reasoning_effort)
    by_effort = effort != "none" if effort else None
    reasons = by_effort if config.reasoning == "auto" else config.reasoning == "on"
    level = "" if effort == "none" else effort
    return Defaults(sampling, variables, reasons, level, config.reasoning_budget, config.reasoning_budget_message)


def _recommended(weights: Weights) -> pb.Sampling:
    sampling = pb.Sampling()
    for name, key in _IN_GGUF.items():
        if (text := weights.metadata(f"general.sampling.{key}")) is not None:
            try:
                # Other programs spell a top_k that is off as -1.
                _set(sampling, name, 0 if (name, text) == ("top_k", "-1") else float(text))
            except ValueError as error:
                log.warning("ignoring the model's general.sampling.%s: %s", key, error)
    return sampling


def _set(sampling: pb.Sampling, name: str, value: float) -> None:
    low, high = SAMPLING_RANGES[name]
    if not low <= value <= high:  # NaN fails too
        raise ValueError(f"{value:g} is not from {low:g} to {high:.10g}")
    setattr(sampling, "temperature" if name == "temp" else name, int(value) if name == "top_k" else value)
