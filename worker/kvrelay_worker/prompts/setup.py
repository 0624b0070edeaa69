"""Makes a worker's Prompter from its settings."""

from collections.abc import Callable
from pathlib import Path

from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts.prompter import Prompter


def prompter_maker(config: AnswerConfig) -> Callable[[Weights], Prompter]:
    """Raises ModelError for what is wrong with the settings, before any time goes into loading a model."""
    try:
        template = Path(config.chat_template).read_text(encoding="utf-8-sig") if config.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read --chat-template {config.chat_template}: {error}") from None
    return lambda weights: Prompter(weights.vocabulary, template)
