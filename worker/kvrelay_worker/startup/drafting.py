"""Loads what `--speculate` names."""

from dataclasses import replace

from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.context import Context
from kvrelay_worker.engine.drafter import Drafter
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.families import has_own_memory
from kvrelay_worker.engine.offload import Offload
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

# Heads in a file of their own, which read the cells of a target of that architecture.
_ASSISTANTS = {"gemma4-assistant": "gemma4"}
# Models of one family pad their vocabularies to different sizes.
_MAX_PADDING_TOKENS = 512


def draft_files(config: WorkerConfig) -> models.ModelFiles | None:
    """The draft model's files, if any. It checks the settings too, before any time goes into loading a model."""
    kind, _, spec = (config.speculate or "").partition(":")
    if config.speculate not in (None, "ngram", "mtp") and not (kind == "draft" and spec):
        raise ModelError(f"--speculate takes ngram, mtp or draft:MODEL, not {config.speculate!r}")
    if config.speculate and config.exact:
        raise ModelError("--speculate changes the batches that tokens are evaluated in, so it cannot go with --exact")
    if config.draft_min > config.draft_max:
        raise ModelError(f"--draft-min {config.draft_min} is above --draft-max {config.draft_max}")
    return models.resolve(spec) if spec else None


def load_drafter(config: WorkerConfig, target: Engine, files: models.ModelFiles | None) -> Drafter | None:
    """Loads the draft model or MTP head and adds it to the fingerprint: its state travels with the target's."""
    if not files and config.speculate != "mtp":
        return None
    try:
        drafter = _from_file(config, target, files) if files else _own_head(target)
    except EngineError as error:
        raise ModelError(f"--speculate {config.speculate}: {error}") from None
    target.add_to_fingerprint("draft", drafter.digest)
    return drafter


def _own_head(target: Engine) -> Drafter:
    weights = target.weights
    if weights.metadata(f"{weights.architecture}.nextn_predict_layers") in (None, "0"):
        raise EngineError("this model has no MTP head: use ngram, or draft:MODEL")
    if has_own_memory(weights):
        raise EngineError(f"the MTP head of {weights.architecture} models is not supported: use ngram")
    return Drafter(target, Engine(weights, "", replace(target.options, draft_tokens=0), target), "mtp", head=True)


def _from_file(config: WorkerConfig, target: Engine, files: models.ModelFiles) -> Drafter:
    weights = Weights(files.paths, Offload(None if target.weights.gpus else 0, config.device), mtp=True)
    _check_vocabulary(weights.vocabulary, target.vocabulary)
    digest = models.weights_digest(files)
    if wanted := _ASSISTANTS.get(weights.architecture):
        width = weights.metadata(f"{weights.architecture}.embedding_length_out")
        if target.weights.architecture != wanted or width != str(target.context.hidden_width):
            raise EngineError(f"it is the head of another model: a {wanted} model of width {width}")
        return Drafter(target, Context(weights, target.context.shape, target.context), digest, head=True)
    if has_own_memory(weights):
        raise EngineError(f"{weights.architecture} models cannot draft")
    return Drafter(
        target,
        Engine(weights, digest, replace(target.options, draft_tokens=0, ctx=target.pool_tokens)),
        digest,
        head=False,
    )


def _check_vocabulary(draft: Vocabulary, target: Vocabulary) -> None:
    advice = "choose a smaller model of the same family"
    if abs(draft.size - target.size) > _MAX_PADDING_TOKENS:
        raise EngineError(f"it has {draft.size} tokens, and the model has {target.size}: {advice}")
    for token in range(min(draft.size, target.size)):
        if draft.piece(token) != target.piece(token) and token not in draft.control and token not in target.control:
            raise EngineError(f"its token {token} is not the model's: {advice}")
