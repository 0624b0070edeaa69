"""The live part of a run: start, torment, heal, probe, stop. It records what it sees and leaves the verdict."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress

from kvrelay import AsyncClient, Status
from kvrelay.errors import ClusterStartError, KvrelayError
from kvrelay_chaos import clients, nemesis
from kvrelay_chaos.cluster import Cluster
from kvrelay_chaos.history import Healed, History, IncidentKind
from kvrelay_chaos.rig import CoordinatorNode, leaks
from kvrelay_chaos.workload import Workload
from kvrelay_common.process import cancel

_TICK_S = 0.1
_SAMPLE_S = 1.0
_NEWS_S = 10.0
# Twice the longest time for which a coordinator backs off from a worker or a link.
_BACKOFF_S = 30.0

Say = Callable[[str], None]


def _unready(status: Status) -> list[str]:
    workers = [f"{worker.id} is {worker.state}" for worker in status.workers if not worker.healthy]
    hosts = [f"{host.id} is {host.state}" for host in status.hosts if host.state != "ready"]
    lenders = [lender for worker in status.workers for lender in worker.lenders if lender.state != "ready"]
    models = [f"{model.name} has failed to load: {model.failure}" for model in status.models if model.failure]
    return [*workers, *hosts, *models, *(f"the lender {lender.address} is {lender.state}" for lender in lenders)]


async def _outwait(cluster: Cluster, node: CoordinatorNode, complaints: Callable[[Status], list[str]]) -> list[str]:
    """The complaints that are still true when patience runs out."""
    patience_s = cluster.settings.patience
    deadline_s = time.monotonic() + patience_s
    async with AsyncClient(node.address, **cluster.operator) as sdk:
        while True:
            try:
                left = complaints(await sdk.status(timeout=patience_s))
            except KvrelayError as error:
                left = [f"no status: {error}"]
            if not left or time.monotonic() > deadline_s:
                return [f"{complaint}, says {node.name}" for complaint in left]
            await asyncio.sleep(_TICK_S)


async def _expect_none(cluster: Cluster, kind: IncidentKind, complaints: Callable[[Status], list[str]]) -> None:
    waits = (_outwait(cluster, node, complaints) for node in cluster.coordinators)
    for complaint in itertools.chain(*await asyncio.gather(*waits)):
        cluster.incident(kind, complaint)


async def _watch(cluster: Cluster) -> None:
    while True:
        cluster.inspect()
        await asyncio.sleep(_SAMPLE_S)


async def _until_enough(cluster: Cluster, history: History, say: Say) -> None:
    """Waits for the run's duration, requests and faults. An incident ends it early, while the logs are short."""
    settings = cluster.settings
    start_s = told_s = advanced_s = history.now_s()
    best = None
    while not history.incidents:
        now_s = history.now_s()
        progress = min(history.requests, settings.requests), min(history.landed_faults, settings.faults)
        reached = progress == (settings.requests, settings.faults)
        if reached and now_s - start_s >= settings.duration:
            return
        if progress != best:
            best, advanced_s = progress, now_s
        if not reached and now_s - advanced_s > settings.patience:
            cluster.incident("stuck", f"the run stays at {history.requests} requests and {progress[1]} faults")
        if now_s - told_s >= _NEWS_S:
            told_s = now_s
            say(f"{now_s - start_s:.0f} s: {history.requests} requests, {history.landed_faults} faults")
        await asyncio.sleep(_TICK_S)


async def _torment(cluster: Cluster, workload: Workload, history: History, say: Say) -> None:
    stop = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        talking = [
            tasks.create_task(
                clients.converse(client, cluster.addresses, workload, history, stop, **cluster.client(client))
            )
            for client in range(cluster.settings.clients)
        ]
        harming = tasks.create_task(nemesis.torment(cluster, history, stop))
        await _until_enough(cluster, history, say)
        stop.set()
        await harming
        history.add(Healed(history.now_s()))
        await asyncio.wait(talking, timeout=cluster.settings.patience)
        await cancel(*talking)


async def _probe(cluster: Cluster, workload: Workload, history: History, index: int) -> None:
    """Sends new prompts through one coordinator until one is handed off."""
    deadline_s = time.monotonic() + min(cluster.settings.patience, _BACKOFF_S)
    async with AsyncClient(cluster.addresses[index], connect_timeout=15, **cluster.client(0)) as sdk:
        for number in itertools.count():
            name = f"probe.{index}.{number}"
            try:
                async with asyncio.timeout(cluster.settings.patience):
                    request = await clients.send(sdk, history, workload.probe(name), name, index)
            except TimeoutError:
                return
            if request.answers[0].route == "remote" or time.monotonic() > deadline_s:
                return
            await asyncio.sleep(0.5)


async def _probe_hosted(cluster: Cluster, workload: Workload, history: History) -> None:
    """Asks for each of the hosts' models, through the coordinators in turn."""
    for model, index in zip(cluster.hosted, itertools.cycle(range(len(cluster.coordinators)))):
        name = f"probe.{model}"
        async with AsyncClient(cluster.addresses[index], connect_timeout=15, **cluster.client(0)) as sdk:
            with suppress(TimeoutError):  # it is recorded as hung
                async with asyncio.timeout(cluster.settings.patience):
                    await clients.send(sdk, history, workload.probe(name, model), name, index)


async def _examine(cluster: Cluster, workload: Workload, history: History) -> None:
    await _expect_none(cluster, "stuck", _unready)
    if cluster.stranger:  # it has no partner, and an idle cluster may bind every probe to it
        await cluster.drain(cluster.stranger)
    for index in range(len(cluster.coordinators)):
        await _probe(cluster, workload, history, index)
    await _probe_hosted(cluster, workload, history)
    await _expect_none(cluster, "leak", leaks)


async def perform(cluster: Cluster, workload: Workload, history: History, say: Say) -> None:
    """Takes the cluster through the whole run. Raises ClusterStartError if it does not come up at first."""
    await asyncio.gather(*map(cluster.bring_up, cluster.nodes))
    await cluster.await_lenders()
    for node in cluster.coordinators:
        if unready := await _outwait(cluster, node, _unready):
            raise ClusterStartError("; ".join(unready))
    watching = asyncio.create_task(_watch(cluster))
    try:
        await _torment(cluster, workload, history, say)
        say("healed; looking for leaks")
        try:
            await asyncio.gather(*map(cluster.bring_up, cluster.nodes))
        except ClusterStartError as error:
            cluster.incident("stuck", str(error))
        else:
            await _examine(cluster, workload, history)
    finally:
        await cancel(watching)
    # Lenders last, or their worker would set out to load its model afresh.
    await asyncio.gather(*(cluster.drain(node) for node in cluster.nodes if node not in cluster.lenders))
    await asyncio.gather(*map(cluster.drain, cluster.lenders))
    cluster.inspect_logs()
