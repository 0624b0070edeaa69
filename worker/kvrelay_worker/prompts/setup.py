"""Makes a worker's Prompter from its settings."""

import dataclasses
import logging
from pathlib import Path

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_worker.config.answers import SAMPLING_RANGES, AnswerConfig
from kvrelay_worker.engine import builtin_templates
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts.conversation import read_kwargs
from kvrelay_worker.prompts.defaults import Defaults
from kvrelay_worker.prompts.prompter import Prompter

log = logging.getLogger(__name__)

# The key under general.sampling for each setting.
_IN_GGUF = {"temp": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repeat_penalty": "penalty_repeat"}


@dataclasses.dataclass(frozen=True)
class PrompterMaker:
    """The operator's template and defaults, from which a Prompter is made once there is a vocabulary."""

    template: str | None
    defaults: Defaults

    def __call__(self, weights: Weights) -> Prompter:
        return self._make(weights.vocabulary, _recommended(weights))

    def load(self, paths: list[Path]) -> Prompter:
        """Makes the Prompter that helper processes share, from the model's files."""
        vocabulary = Vocabulary.load_alone(paths)
        return self._make(vocabulary, _recommended(vocabulary))

    def _make(self, vocabulary: Vocabulary, sampling: pb.Sampling) -> Prompter:
        sampling.MergeFrom(self.defaults.sampling)
        if fields := sampling.ListFields():
            log.info("sampling defaults: %s", ", ".join(f"{field.name} {_shown(value)}" for field, value in fields))
        return Prompter(vocabulary, self.template, dataclasses.replace(self.defaults, sampling=sampling))


def prompter_maker(config: AnswerConfig) -> PrompterMaker:
    """Raises ModelError for what is wrong with the settings, before any time goes into loading a model."""
    return PrompterMaker(_template(config.chat_template) if config.chat_template else None, _defaults(config))


def _template(given: str) -> str:
    """--chat-template is a file, or else the name of a built-in format, or else the Jinja itself."""
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        if given in builtin_templates.names() or "{{" in given or "{%" in given:
            return given
        names = "" if Path(given).suffix == ".jinja" else f". Built in are: {', '.join(builtin_templates.names())}"
        raise ModelError(f"cannot read --chat-template {given}: {error}{names}") from None


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, int | float) else str(value)


def _defaults(config: AnswerConfig) -> Defaults:
    sampling = pb.Sampling(samplers=config.samplers)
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


def _recommended(model: Weights | Vocabulary) -> pb.Sampling:
    """The sampling settings that the model's file names."""
    sampling = pb.Sampling()
    for name, key in _IN_GGUF.items():
        if (text := model.metadata(f"general.sampling.{key}")) is not None:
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
    name = "temperature" if name == "temp" else name
    # An unset field reads as a zero of its type.
    setattr(sampling, name, type(getattr(sampling, name))(value))
