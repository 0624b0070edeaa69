"""A worker's settings, each declared once: see kvrelay_common.settings."""

from dataclasses import dataclass

from kvrelay_common.settings import setting, topic
from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.config.engine import EngineConfig
from kvrelay_worker.config.lender import BorrowerConfig
from kvrelay_worker.config.node import NodeConfig, WorkConfig
from kvrelay_worker.config.state import StateConfig


@topic("The model")
class ModelConfig:
    alias: str | None = setting(
        None,
        "The name that clients call the model, or several with commas. By default, its file's or repository's.",
        "-a",
    )
    mmproj: str | None = setting(
        None, "A projector for images: a GGUF file, hf:org/repo or none. By default, the model repository's."
    )
    image_max_tokens: int | None = setting(None, "For models that scale with an image's size.", within=(1, 1 << 20))


@topic("Speculation")
class SpeculationConfig:
    speculate: str | None = setting(
        None, "Draft tokens ahead, and check them in one step.", metavar="ngram|mtp|draft:MODEL"
    )
    draft_max: int = setting(16, "The longest draft.", within=(1, 63))
    draft_min: int = setting(0, "Draft this many tokens even where that does not pay.", within=(0, 63))


@dataclass(frozen=True, kw_only=True)
class ServingConfig(ModelConfig, EngineConfig, SpeculationConfig, AnswerConfig, StateConfig, WorkConfig):
    """How a model is served: the settings that `kvrelay up` passes on to each of its workers."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(NodeConfig, ServingConfig, BorrowerConfig):
    """All that one worker is told."""

    model: str
