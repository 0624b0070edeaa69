"""Faults of hosts, of their workers and of their models. Clients cause most loads, as one model has no room."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from kvrelay import AsyncClient
from kvrelay.errors import KvrelayError, ModelNotFoundError, UnavailableError
from kvrelay_chaos import blows
from kvrelay_chaos.blows import Blow, Kind, Lane
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.host_node import HostNode

# A host takes up to 1.5 s to notice a new file.
_NOTICE_S = 2.0
_LONGEST_AIM_S = 2.0
_CALL_S = 15.0


def _a_host(cluster: Cluster, rng: random.Random) -> Sequence[HostNode]:
    return [rng.choice(cluster.hosts)]


async def _strike_worker(freeze: bool, cluster: Cluster, rng: random.Random) -> Blow:
    (host,) = _a_host(cluster, rng)
    return Blow(host.name, await blows.strike_children(host.serving_processes(), freeze, cluster, rng))


async def _operate(load: bool, cluster: Cluster, rng: random.Random) -> Blow:
    """An operator loads a model that is not loaded, or unloads one that is."""
    try:
        async with AsyncClient(cluster.addresses, connect_timeout=15, **cluster.operator) as sdk:
            offered = [model for model in await sdk.models(timeout=_CALL_S) if model.hosts]
            if not (choices := [model.name for model in offered if (model.status == "unloaded") == load]):
                return Blow("none", landed=False)
            name = rng.choice(choices)
            if load:
                return Blow(name, (await sdk.load_model(name, timeout=cluster.settings.patience)).changed)
            return Blow(name, bool((await sdk.unload_model(name, timeout=cluster.settings.patience)).hosts))
    except (UnavailableError, ModelNotFoundError, TimeoutError):  # another lane's fault hid the hosts
        pass
    except KvrelayError as error:
        cluster.incident("operator", f"{'a load' if load else 'an unload'} ended in {error.code}: {error.message}")
    return Blow("none", landed=False)


async def _replace_weights(cluster: Cluster, _: random.Random) -> Blow:
    """Renames other weights over a model on every host. Once the old workers have gone, the old weights are wrong."""
    name, versions = next((name, versions) for name, versions in cluster.hosted.items() if len(versions) > 1)
    old, new = versions
    versions.reverse()
    cluster.offer(name, [old.weights, new.weights])
    for host in cluster.hosts:
        await asyncio.to_thread(new.put, host.options["models_dir"], name, copy=True)
    await asyncio.sleep(_NOTICE_S)

    async def is_replaced() -> bool:
        for coordinator in cluster.coordinators:
            status = await cluster.status_of(coordinator)
            if not status or any(worker.fingerprint.get("weights") == old.weights for worker in status.workers):
                return False
            # A load that began earlier has the old file open.
            if any(held.name == name and held.state == "loading" for host in status.hosts for held in host.models):
                return False
        return True

    await blows.expect(cluster, is_replaced, f"the old weights of {name} are still served")
    cluster.offer(name, [new.weights])
    return Blow(name)


def _kind(strike: Callable[..., Awaitable[Blow]], *arguments: object, stills: tuple[Lane, ...] = ()) -> Kind:
    """A fault that first gives a hosted model's stream a moment to begin. A host's workers cannot be slowed."""

    async def aimed(cluster: Cluster, rng: random.Random) -> Blow:
        started_s = time.monotonic()
        await cluster.hosted_stream_begins(_LONGEST_AIM_S)
        after_s = time.monotonic() - started_s
        return replace(await strike(*arguments, cluster, rng), after_s=after_s)

    return Kind("host", aimed, "hosts", stills)


KINDS: dict[str, Kind] = {
    "host_kill": _kind(blows.kill, _a_host, 2.0),
    "kill_hosts": _kind(blows.kill, lambda cluster, _: cluster.hosts, 0.0),
    "host_freeze": _kind(blows.freeze, _a_host),
    "host_drain": _kind(blows.drain, _a_host),
    "hosted_kill": _kind(_strike_worker, False),
    "hosted_freeze": _kind(_strike_worker, True),
    "model_load": Kind("host", functools.partial(_operate, True), "hosts"),
    "model_unload": _kind(_operate, False),
    # A stream that loses its coordinator or its worker while its weights go has nowhere to go on.
    "model_replaced": _kind(_replace_weights, stills=("process", "network", "reload")),
}
