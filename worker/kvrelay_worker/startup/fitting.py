"""Holds a worker's settings against this machine's free memory, and settles those that were left open."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import fit
from kvrelay_worker.engine.estimate import Estimator
from kvrelay_worker.engine.layout import EngineOptions, lay_out
from kvrelay_worker.engine.offload import Offload, chosen_gpus
from kvrelay_worker.models import cache
from kvrelay_worker.startup import host_memory

log = logging.getLogger(__name__)

# For graphs, frames in flight and requests.
_HOST_MARGIN_BYTES = 128 << 20
_UNKNOWN_ROOM_BYTES = 1 << 50


@contextlib.contextmanager
def lock_gpus(offload: Offload) -> Iterator[None]:
    """Makes workers that share a GPU load one at a time. Otherwise each would count on the same free memory."""
    with contextlib.ExitStack() as stack:
        for name in sorted(gpu.name for gpu in chosen_gpus(offload)):
            with contextlib.suppress(OSError):
                stack.enter_context(cache.locked(cache.home() / "devices" / name, f"load a model on {name}"))
        yield


def _room(config: WorkerConfig, estimator: Estimator) -> dict[str, int]:
    room = {}
    for gpu in estimator.weights.devices:
        if (free := gpu.free_bytes()) is None:
            log.warning("%s does not report its memory: assuming that its share fits", gpu.name)
        room[gpu.name] = _UNKNOWN_ROOM_BYTES if free is None else free - (config.fit_target << 20)
    return room | {fit.HOST: host_memory.free_bytes() - _HOST_MARGIN_BYTES}


def settle(config: WorkerConfig, estimator: Estimator, options: EngineOptions) -> tuple[Offload, EngineOptions]:
    """The offload and options that fit, nearest to those given. Raises ModelError if the flags allow none."""
    weights = estimator.weights
    offload, layout = weights.offload, lay_out(weights, options)
    gpus = [device.name for device in weights.devices]
    all_layers = weights.layers if offload.gpu_layers is None else min(offload.gpu_layers, weights.layers)
    wanted = fit.Sizing(layout.slot_tokens, all_layers, offload.cpu_moe_layers, offload.tensor_split)

    def settings(sizing: fit.Sizing) -> tuple[Offload, EngineOptions]:
        return replace(
            offload,
            gpu_layers=offload.gpu_layers if sizing.gpu_layers == all_layers else sizing.gpu_layers,
            cpu_moe_layers=sizing.cpu_moe_layers,
            tensor_split=sizing.tensor_split,
        ), replace(options, ctx=sizing.slot_tokens * layout.contexts)

    needs = functools.cache(lambda sizing: estimator.needs(*settings(sizing)))
    problem = fit.Problem(needs, _room(config, estimator), gpus, weights.layers, weights.has_experts, layout.contexts)
    open_layers = config.gpu_layers is None
    freedom = fit.Freedom(
        least_slot_tokens=config.fit_ctx if config.ctx is None else None,
        layers=open_layers,
        experts=open_layers and config.n_cpu_moe is None and not config.cpu_moe,
        split=not config.tensor_split,
    )
    chosen = fit.choose(wanted, freedom, problem)
    if flags := fit.changes(wanted, chosen, problem):
        log.warning("to fit in memory, running with %s", flags)
    for name, usage in needs(chosen).items():
        log.info("memory on %s: %s, with room for %s", name, usage, fit.size(problem.room[name]))
    if (spare := problem.room[fit.HOST] - needs(chosen)[fit.HOST].total) < config.cache_ram:
        log.warning("only %s of RAM is left for cached state: lower --cache-ram to that", fit.size(spare))
    return settings(chosen)
