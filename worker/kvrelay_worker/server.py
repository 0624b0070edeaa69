"""A worker's life: listen, load, serve, drain."""

import asyncio
import functools
import logging
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from kvrelay_common.limits import HEARTBEAT_S, MAX_MESSAGE_BYTES
from kvrelay_common.network import Listener, split_address
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine, EngineOptions
from kvrelay_worker.engine.weights import Placement, Weights
from kvrelay_worker.errors import EngineError, ModelError
from kvrelay_worker.prompts import Prompter
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.archive import Archive, CheckpointPolicy
from kvrelay_worker.scheduler.scheduler import Scheduler
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.scheduler.watchdog import Watchdog
from kvrelay_worker.service import WorkerService
from kvrelay_worker.state.cache import Cache
from kvrelay_worker.state.disk import Disk
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.links import Links

log = logging.getLogger(__name__)

_DRAIN_S = 5.0


@dataclass(frozen=True)
class Parts:
    """The makers of the parts that a test harness may wrap."""

    engine: Callable[[Weights, str, EngineOptions], Engine] = Engine
    encoder: Callable[[bytes, bytes], Encoder] = Encoder


def _read_template(config: WorkerConfig) -> str | None:
    try:
        return Path(config.chat_template).read_text(encoding="utf-8-sig") if config.chat_template else None
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read --chat-template {config.chat_template}: {error}") from None


def _load(config: WorkerConfig, parts: Parts, thread: EngineThread, service: WorkerService) -> Runtime:
    template = _read_template(config)
    if config.exact and config.ctx and config.ctx < 2 * config.slots:
        raise ModelError(
            f"with --exact each of {config.slots} slots gets a share of --ctx {config.ctx}: too few tokens"
        )
    disk = Disk(Path(config.cache_dir).expanduser(), config.role, config.cache_disk) if config.cache_dir else None
    files = models.resolve(config.model)
    weights = Weights(files.paths, Placement(config.gpu_layers, config.device, config.tensor_split))
    if not weights.gpus and (config.gpu_layers or config.tensor_split):
        log.warning("a GPU was asked for, but this build of llama.cpp finds none: running on the CPU")
    options = EngineOptions(
        config.slots, config.threads, config.ctx, config.cache_type_k, config.cache_type_v, config.exact
    )
    try:
        engine = parts.engine(weights, models.weights_digest(files), options)
    except EngineError as error:
        raise ModelError(f"{files.paths[0]}: {error}") from None
    if engine.slot_tokens > weights.trained_tokens:
        log.warning("the model was trained on %d tokens: longer requests may get poor answers", weights.trained_tokens)
    cache = Cache(config.cache_ram, disk)
    archive = Archive(engine, cache, CheckpointPolicy(config.checkpoint_every, config.checkpoints))
    watchdog = Watchdog(config.hang_timeout, engine.step_s)
    publish = functools.partial(thread.post, service.dispatch)
    scheduler = Scheduler(engine, cache, archive, watchdog, publish, config.stream_interval_ms / 1000)
    prompter = Prompter(engine.vocabulary, template)
    return Runtime(config.alias or files.name, engine, scheduler, thread, cache, Links(config.zstd), prompter)


async def serve(config: WorkerConfig, stop: asyncio.Event, announce: Announce, parts: Parts | None = None) -> None:
    """Raises ModelError or ListenError if the worker cannot start."""
    parts = parts or Parts()
    # After each call into llama.cpp the engine thread has to win the GIL back. By default that can take 5 ms.
    sys.setswitchinterval(0.0005)
    # A coordinator wraps a client's largest request in a little more.
    listener = Listener(config.listen, ["kvrelay.v1.WorkerService"], 2 * MAX_MESSAGE_BYTES)
    worker_id = config.id or f"{socket.gethostname()}:{split_address(listener.address)[1]}"
    service, thread = WorkerService(config, worker_id, parts.encoder), EngineThread()
    add_WorkerServiceServicer_to_server(service, listener.server)  # type: ignore[arg-type]
    await listener.set_serving(False)
    await listener.server.start()
    announce({"listen": listener.address})

    async def start_and_watch() -> None:
        runtime = service.runtime = await thread.start(lambda: _load(config, parts, thread, service))
        service.changed()
        await listener.set_serving(True)
        engine = runtime.engine
        log.info(
            "serving %s on %s as %s: %s, %d threads, %d slots, %d tokens",
            *(runtime.model_name, listener.address, config.role, ",".join(engine.weights.gpus) or "CPU"),
            *(config.threads, engine.slots, engine.pool_tokens),
        )
        while not runtime.scheduler.watchdog.is_hopeless(time.monotonic()):  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_S)
        raise ModelError("the engine has hung for good: exiting, so that this worker can be started again")

    running, stopping = asyncio.create_task(start_and_watch()), asyncio.create_task(stop.wait())
    try:
        for finished in await first_of(stopping, running, thread.ended):
            finished.result()
        await listener.set_serving(False)
        service.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                await service.idle()
                thread.stop()
                if service.runtime:
                    await thread.ended
    finally:
        await cancel(running, stopping)
        await listener.server.stop(None)
        if service.runtime:
            await service.runtime.links.close()
            service.runtime.cache.close(_DRAIN_S)
