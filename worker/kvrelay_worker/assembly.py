"""Builds the parts of a worker, on its engine thread."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.loading import MakeEngine, load_engine
from kvrelay_worker.prompts.setup import prompter_maker
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.archive import Archive, CheckpointPolicy
from kvrelay_worker.scheduler.jobs import Event, Job
from kvrelay_worker.scheduler.scheduler import Scheduler
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.disk import Disk
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.links import Links


@dataclass(frozen=True)
class Parts:
    """The makers of the parts that a test harness may wrap."""

    engine: MakeEngine = Engine
    encoder: Callable[[bytes, bytes], Encoder] = Encoder


def assemble(
    config: WorkerConfig,
    parts: Parts,
    thread: EngineThread,
    links: Links,
    dispatch: Callable[[list[tuple[Job, Event]], bool], None],
) -> Runtime:
    make_prompter = prompter_maker(config)
    disk = Disk(Path(config.cache_dir).expanduser(), config.role, config.cache_disk) if config.cache_dir else None
    files = models.resolve(config.model)
    engine = load_engine(config, files, parts.engine)
    cache = Cache(config.cache_ram, disk)
    archive = Archive(engine, cache, CheckpointPolicy(config.checkpoint_every, config.checkpoints))
    watchdog = Watchdog(config.hang_timeout, engine.step_s)
    publish = functools.partial(thread.post, dispatch)
    scheduler = Scheduler(engine, cache, archive, watchdog, publish, config.stream_interval_ms / 1000)
    return Runtime(config.alias or files.name, engine, scheduler, thread, cache, links, make_prompter(engine.weights))
