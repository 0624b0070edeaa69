"""Holds a worker's settings against this machine's free memory, and settles those that were left open."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine import fit, library, remote
from kvrelay_worker.engine.estimate import Estimator
from kvrelay_worker.engine.layout import EngineOptions, lay_out
from kvrelay_worker.engine.offload import Offload, chosen_gpus
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.models import cache
from kvrelay_worker.startup import host_memory

log = logging.getLogger(__name__)

# For graphs, frames in flight and requests.
_HOST_MARGIN_BYTES = 128 << 20
_UNKNOWN_ROOM_BYTES = 1 << 50
# Of a GPU's memory. The rest is for what no dry run shows, such as a projector's buffers and the driver's own.
_GROWTH_SHARE = 0.92
# The same for a GPU whose memory is the system's.
_GROWTH_SHARE_OF_RAM = 0.5
_DEFAULT_CACHE_BYTES = 2 << 30
# Of the free RAM. A host may have eight GPUs, each with a worker.
_CACHE_SHARE = 1 / 8


@contextlib.contextmanager
def lock_gpus(offload: Offload) -> Iterator[None]:
    """Makes workers that share a GPU load one at a time. Otherwise each would count on the same free memory."""
    with contextlib.ExitStack() as stack:
        for name in sorted(gpu.name for gpu in chosen_gpus(offload) if gpu.name not in remote.lent):
            with contextlib.suppress(OSError):
                stack.enter_context(cache.locked(cache.home() / "devices" / name, f"load a model on {name}"))
        yield


def _room(config: WorkerConfig, gpus: Sequence[library.Device]) -> tuple[dict[str, int], dict[str, int]]:
    """The bytes of each device that the model may take, and the fewer that its pool may grow into unasked."""
    is_mapped = config.mmap and config.load_mode in (None, "auto", "mmap", "mmap+mlock")
    free_bytes = host_memory.free_bytes() if is_mapped else host_memory.allocatable_bytes()
    host_bytes, margin_bytes = free_bytes - _HOST_MARGIN_BYTES, config.fit_target << 20
    room, growth = {fit.HOST: host_bytes}, {fit.HOST: host_bytes}
    for gpu in gpus:
        if memory := gpu.memory():
            room[gpu.name] = memory.free_bytes - margin_bytes
            share = (_GROWTH_SHARE_OF_RAM if remote.shares_ram(gpu) else _GROWTH_SHARE) / config.fit_share
            growth[gpu.name] = min(memory.free_bytes, int(memory.total_bytes * share)) - margin_bytes
        else:
            log.warning("%s does not report its memory: assuming that its share fits", gpu.name)
            room[gpu.name], growth[gpu.name] = _UNKNOWN_ROOM_BYTES, 0
    return room, growth


def settle(config: WorkerConfig, estimator: Estimator, options: EngineOptions) -> tuple[Offload, EngineOptions]:
    """The offload and options that fit, nearest to those given. Where GPUs have room to spare, the pool grows.

    Raises ModelError if the flags allow nothing that fits.
    """
    weights = estimator.weights
    offload, layout, trained_tokens = weights.offload, lay_out(weights, options), weights.trained_tokens
    gpus = [device.name for device in weights.devices]
    all_layers = weights.layers if offload.gpu_layers is None else min(offload.gpu_layers, weights.layers)
    wanted = fit.Sizing(layout.context_tokens, all_layers, offload.cpu_moe_layers, offload.tensor_split, options.slots)

    def settings(sizing: fit.Sizing) -> tuple[Offload, EngineOptions]:
        is_grown = sizing.context_tokens > wanted.context_tokens
        return replace(
            offload,
            gpu_layers=offload.gpu_layers if sizing.gpu_layers == all_layers else sizing.gpu_layers,
            cpu_moe_layers=sizing.cpu_moe_layers,
            tensor_split=sizing.tensor_split,
        ), replace(
            options,
            ctx=sizing.context_tokens * layout.contexts,
            slots=sizing.slots,
            most_slot_tokens=trained_tokens if is_grown else None,
        )

    needs = functools.cache(lambda sizing: estimator.needs(*settings(sizing)))
    room, growth_room = _room(config, weights.devices)
    problem = fit.Problem(needs, room, gpus, weights.layers, weights.has_experts, layout.contexts)
    open_layers = config.gpu_layers is None
    freedom = fit.Freedom(
        least_context_tokens=config.fit_ctx if config.ctx is None else None,
        layers=open_layers,
        experts=open_layers and config.n_cpu_moe is None and not config.cpu_moe,
        split=not config.tensor_split and offload.split_mode == "layer",
        slots=config.slots is None and not config.exact,
    )
    chosen = fit.choose(wanted, freedom, problem)
    if flags := fit.changes(wanted, chosen, problem):
        log.warning("to fit in memory, running with %s", flags)
    all_state_on_gpus = weights.on_gpu and all_layers == weights.layers and config.kv_offload
    if all_state_on_gpus and replace(chosen, tensor_split=wanted.tensor_split) == wanted:
        chosen = fit.grow(chosen, freedom, replace(problem, room=growth_room), trained_tokens)
    for name, usage in needs(chosen).items():
        log.info("memory on %s: %s, with room for %s", name, usage, fit.size(room[name]))
    if (spare := room[fit.HOST] - needs(chosen)[fit.HOST].total) < _given_or_default(config.cache_ram):
        log.warning("only %s of RAM is left for cached state: lower --cache-ram to that", fit.size(spare))
    return settings(chosen)


def _given_or_default(cache_bytes: int | None) -> int:
    return _DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes


def ram_cache_bytes(config: WorkerConfig, packer: Packer) -> int:
    """--cache-ram, or by default enough for a full pool's state, as far as that is a small share of the free RAM."""
    if config.cache_ram is not None:
        return config.cache_ram
    token_bytes, checkpoint_bytes = packer.state_sizes()
    pool_bytes = packer.engine.pool_tokens * token_bytes + packer.engine.slots * checkpoint_bytes
    return max(min(pool_bytes, int(host_memory.free_bytes() * _CACHE_SHARE)), _DEFAULT_CACHE_BYTES)
