"""Gets models loaded: tells the hosts what requests need, and passes on an operator's loads and unloads."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import grpc

from kvrelay.errors import InvalidRequestError, ModelNotFoundError, UnavailableError, from_rpc_error
from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import models_pb2 as mpb
from kvrelay_coordinator.core.cluster.catalog import Catalog
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.placement.loading import Loader, Need
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.fleet.hosts import HostLine

_TICK_S = 0.1
# A model stays in use for this long after its last job, which may only be between two attempts.
_LINGER_S = 0.15
_CALL_S = 10.0
# A host reports at least twice in this time.
_REPORT_S = 1.0


@dataclass(eq=False)
class Use:
    """What one request or job does with a model. `model` is the cluster's name, or empty while that is not known."""

    model: str = ""
    weights: str = ""
    is_waiting: bool = False
    has_slot: bool = False


class Supply:
    """Knows what this coordinator's requests need, and which of those models are on their way."""

    def __init__(
        self, lines: Mapping[str, HostLine], hosts: Sequence[HostView], directory: Directory, catalog: Catalog
    ) -> None:
        self._lines, self._hosts, self._catalog = lines, hosts, catalog
        self.loader = Loader(hosts, directory)
        # Set by whoever runs the queue.
        self.queue: Queue | None = None
        self.uses: dict[Use, None] = {}
        # By model, in the order in which they came to be needed: when each of its weights was last in use.
        self._used_s: dict[str, dict[str, float]] = {}

    @contextmanager
    def using(self, use: Use) -> Iterator[Use]:
        self.uses[use] = None
        try:
            yield use
        finally:
            del self.uses[use]

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self.refresh()

    def refresh(self) -> None:
        """Decides anew, and tells the hosts. Call it where a tick's delay would count."""
        if not (self._hosts or self._used_s):
            self.loader.note_pooled_loads()
            return
        now_s = time.monotonic()
        for host, wants in self.loader.decide(self._needs(now_s), now_s).items():
            self._lines[host.address].want(list(wants.values()))

    def all_uses(self) -> Iterator[Use]:
        """One for each job in the queue or in a slot, and for each request that has not got so far."""
        yield from (use for use in self.uses if use.model)
        if self.queue:
            for ticket in self.queue.waiting:
                yield Use(ticket.demand.binding.model, ticket.demand.binding.weights, is_waiting=True)
            for placement in self.queue.running:
                binding = placement.ticket.demand.binding
                yield Use(binding.model, binding.weights, has_slot=True)

    def _needs(self, now_s: float) -> dict[str, Need]:
        uses = list(self.all_uses()) if self._hosts else []
        for use in uses:
            self._used_s.setdefault(use.model, {})[use.weights] = now_s
        self._used_s = {
            model: recent
            for model, times in self._used_s.items()
            if (recent := {weights: used_s for weights, used_s in times.items() if now_s - used_s < _LINGER_S})
        }
        needs = {model: Need(weights=times.keys() - {""}) for model, times in self._used_s.items()}
        for use in uses:
            needs[use.model].n_waiting += use.is_waiting
        return needs

    async def load(self, request: mpb.LoadRequest) -> mpb.LoadResponse:
        model, hosts = self._offered(request.model, request.host)
        if (host := self.loader.nearest(model, hosts, time.monotonic())) is None:
            raise UnavailableError(f"no host can load {model} now: {', '.join(f'{h.id} is {h.state}' for h in hosts)}")
        changed, stub = host.models[model].status == "unloaded", self._lines[host.address].stub
        call = stub.LoadModel(hpb.LoadModelRequest(model=model), timeout=_CALL_S)
        await _tell(host, call, lambda: _has(host, model))
        return mpb.LoadResponse(model=model, host=host.id, changed=changed)

    async def unload(self, request: mpb.UnloadRequest) -> mpb.UnloadResponse:
        model, hosts = self._offered(request.model, request.host)

        async def unload_on(host: HostView) -> None:
            call = self._lines[host.address].stub.UnloadModel(hpb.UnloadModelRequest(model=model), timeout=_CALL_S)
            await _tell(host, call, lambda: "loaded" not in host.states_of(model))

        having = [host for host in hosts if _has(host, model)]
        await asyncio.gather(*map(unload_on, having))
        return mpb.UnloadResponse(model=model, hosts=[host.id for host in having])

    def _offered(self, name: str, host_name: str) -> tuple[str, list[HostView]]:
        """The model that an operator names, and the hosts that offer it. No default stands in for a name here."""
        hosts = [host for host in self._hosts if host_name in ("", host.id, host.address)]
        if host_name and not hosts:
            known = ", ".join(host.id for host in self._hosts) or "none"
            raise InvalidRequestError(f"there is no host {host_name[:200]!r}: the hosts are {known}", field="host")
        for model in sorted(self._catalog.named(name)):
            if offering := [host for host in hosts if host.offer(model)]:
                return model, offering
        offered = ", ".join(sorted({offer.name for host in hosts for offer in host.offers})) or "none"
        who = f"{host_name} does not offer" if host_name else "no host offers"
        raise ModelNotFoundError(f"{who} the model {name[:200]!r}: on offer are {offered}", field="model")


def _has(host: HostView, model: str) -> bool:
    return any(state != "unloading" for state in host.states_of(model))


async def _tell(host: HostView, call: Awaitable[object], shows: Callable[[], bool]) -> None:
    """Makes an operator's call, and gives the host's reports a moment to show it, as the operator will look next."""
    try:
        await call
    except grpc.aio.AioRpcError as error:
        typed = from_rpc_error(error)
        raise type(typed)(f"{host.id}: {typed.message}", field=typed.field) from None
    deadline_s = time.monotonic() + _REPORT_S
    while not shows() and time.monotonic() < deadline_s:  # noqa: ASYNC110
        await asyncio.sleep(_TICK_S / 10)
