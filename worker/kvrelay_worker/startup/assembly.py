"""Builds the parts of a worker, on its engine thread."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvrelay_common.cores import usable_cores
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.pooler import Pooler
from kvrelay_worker.engine.projector import Projector
from kvrelay_worker.errors import EngineError, ModelError
from kvrelay_worker.helpers import Helpers
from kvrelay_worker.images.vision import Vision
from kvrelay_worker.models.adapters import resolve_adapters
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.pooling.batches import PoolScheduler
from kvrelay_worker.pooling.runtime import PoolingRuntime
from kvrelay_worker.prompts.setup import prompter_maker
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.archive import Archive, CheckpointPolicy
from kvrelay_worker.scheduler.outbox import Outbox, Publish
from kvrelay_worker.scheduler.pace import PaceMeter
from kvrelay_worker.scheduler.scheduler import Scheduler
from kvrelay_worker.scheduler.speculation.speculation import Speculation
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.scheduler.warm_up import warm_up
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.startup.drafting import draft_files, load_drafter
from kvrelay_worker.startup.fitting import ram_cache_bytes
from kvrelay_worker.startup.loading import MakeEngine, load_model
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.disk import Disk
from kvrelay_worker.state.kinship import Kinship
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.links import Links

_CROWDED_INTERVAL_MS = 40


@dataclass(frozen=True)
class Parts:
    """The makers of the parts that a test harness may wrap."""

    engine: MakeEngine = Engine
    encoder: Callable[[bytes, bytes], Encoder] = Encoder


def assemble(
    config: WorkerConfig,
    parts: Parts,
    helpers: Helpers,
    thread: EngineThread,
    links: Links,
    dispatch: Publish,
    watch: FileWatch,
) -> Runtime | PoolingRuntime:
    """Loads what the settings name, with its files under `watch`. Raises ModelError or FileChangedError."""
    make_prompter = prompter_maker(config)
    if config.state_group and config.exact:
        raise ModelError("--state-group mixes the state of different weights, so it cannot go with --exact")
    disk = Disk(Path(config.cache_dir).expanduser(), config.role, config.cache_disk) if config.cache_dir else None
    draft, files = draft_files(config), models.resolve(config.model)
    mmproj = models.resolve_projector(config.mmproj, config.model)
    beside = [*(draft.paths if draft else ()), *filter(None, [mmproj])]
    adapters = resolve_adapters(config.lora, config.lora_scaled)
    watch.add([*files.paths, *beside, *(adapter.path for adapter in adapters)])
    helpers.start_loading(files.paths, make_prompter.load)
    engine = load_model(config, files, parts.engine, beside=beside)
    if isinstance(engine, Pooler):
        batches = PoolScheduler(engine, thread.chores, watch, config.hang_timeout)
        helpers.finish_loading()
        watch.check_after_load()
        return PoolingRuntime(config.alias or files.name, engine, batches, thread, helpers, config.slots)
    packer = Packer(engine, load_drafter(config, engine, draft))
    cache = Cache(ram_cache_bytes(config, packer), disk)
    scheduler = _scheduler(config, packer, cache, thread, dispatch, watch)
    helpers.finish_loading()
    grammars, kinship = Grammars(engine.vocabulary), Kinship(packer, config.state_group)
    vision = Vision(_load_projector(config, engine, mmproj), helpers) if mmproj else None
    watch.check_after_load()
    return Runtime(
        config.alias or files.name, engine, scheduler, thread, cache, links, helpers, grammars, kinship, vision
    )


def _scheduler(
    config: WorkerConfig, packer: Packer, cache: Cache, thread: EngineThread, dispatch: Publish, watch: FileWatch
) -> Scheduler:
    engine, drafter = packer.engine, packer.drafter
    try:
        times = warm_up(engine)
        if drafter and drafter.engine and drafter.engine.weights.gpus:
            warm_up(drafter.engine)
    except EngineError as error:
        raise ModelError(f"the model fails a test batch: {error}") from None
    interval_ms = stream_interval_ms(config, on_gpu=bool(engine.weights.gpus), cores=usable_cores())
    return Scheduler(
        packer,
        cache=cache,
        archive=Archive(engine, cache, CheckpointPolicy(config.checkpoint_every, config.checkpoints), watch),
        meter=PaceMeter(times, *packer.state_sizes()),
        watchdog=Watchdog(config.hang_timeout, times.step_s),
        outbox=Outbox(functools.partial(thread.post, dispatch), interval_ms / 1000),
        chores=thread.chores,
        files=watch,
        speculation=Speculation(engine, drafter, config.draft_min) if config.speculate else None,
    )


def stream_interval_ms(config: WorkerConfig, *, on_gpu: bool, cores: int) -> int:
    """How long tokens pile up before they are sent.

    With no core to spare, each message stops one of llama.cpp's threads, and all the others wait for that one.
    """
    if config.stream_interval_ms is not None:
        return config.stream_interval_ms
    return _CROWDED_INTERVAL_MS if not on_gpu and config.threads >= max(cores, 2) else 0


def _load_projector(config: WorkerConfig, engine: Engine, path: Path) -> Projector:
    threads, micro_batch_tokens = config.threads_batch or config.threads, engine.context.shape.micro_batch_tokens
    digest = models.weights_digest(models.ModelFiles(path.name, (path,)))
    return Projector(path, digest, engine.weights, threads, config.image_max_tokens, micro_batch_tokens)
