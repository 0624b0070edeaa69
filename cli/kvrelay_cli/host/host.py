"""A host at work: it tells its Room what the folder, coordinators and workers say, and does what that decides."""

import asyncio
import logging
import signal
import time
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from kvrelay.errors import ConfigurationError, InvalidRequestError, ModelNotFoundError, UnavailableError
from kvrelay.v1 import host_pb2 as hpb
from kvrelay_cli.host.config import HostConfig
from kvrelay_cli.host.folder import QUIET_S, Folder, Listing, Offer
from kvrelay_cli.host.hashing import Hasher
from kvrelay_cli.host.launcher import Berth, Launcher
from kvrelay_cli.host.process import Ending, News, Process
from kvrelay_cli.host.room import Leaving, Model, Need, Room, Tenant, Trouble
from kvrelay_common.process import cancel
from kvrelay_common.reloading import outcomes

log = logging.getLogger(__name__)

_TICK_S, _CREDENTIALS_S = 0.1, 0.5
_NEEDS = {hpb.Want.NEED_SPARE: Need.SPARE, hpb.Want.NEED_WAITING: Need.WAITING}


@dataclass
class Worker:
    """A tenant's process, and what it has been told."""

    berth: Berth
    process: Process | None = None
    progress: float = 0.0
    told_to_drain: bool = False
    logged: Leaving | None = None


class Host:
    """Call it from one event loop only."""

    def __init__(self, config: HostConfig, host_id: str, folder: Folder, launcher: Launcher) -> None:
        self.config, self.id, self.folder, self._launcher = config, host_id, folder, launcher
        self.room = Room(config)
        # A withdrawn model's stays for as long as it has a worker.
        self.offers: dict[str, Offer] = {}
        self.workers: dict[Tenant, Worker] = {}
        self._wants: dict[object, Sequence[hpb.Want]] = {}
        self._hasher = Hasher() if config.hash_ahead else None
        self._on_trial: set[Model] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_step = asyncio.Event()

    async def stepped(self) -> None:
        """Waits until something may have changed."""
        await self._next_step.wait()

    def set_wants(self, caller: object, wants: Sequence[hpb.Want]) -> None:
        self._wants[caller] = wants
        if not wants:
            del self._wants[caller]
        self._step()

    def load(self, name: str) -> None:
        model = self._offered(name)
        if refusal := self.offers[model.name].refusal:
            raise InvalidRequestError(refusal, field="model")
        if self.room.draining:
            raise UnavailableError("the host is draining")
        self.room.load(model)
        self._step()

    def unload(self, name: str) -> None:
        self.room.unload(self._offered(name))
        self._step()

    def _offered(self, name: str) -> Model:
        for model in self.room.models.values():
            if not model.withdrawn and name in (model.name, *self.offers[model.name].aliases):
                return model
        raise ModelNotFoundError(f"this host does not offer {name[:200]!r}", field="model")

    def set_draining(self, draining: bool) -> None:
        self.room.draining = draining
        self._step()

    def pass_hangup_on(self) -> None:
        """Has the loaded workers reload their credentials. It runs in a signal handler."""
        for tenant, worker in list(self.workers.items()):
            if worker.process and tenant.ready_s is not None and not tenant.stopping:
                worker.process.signal(signal.SIGHUP)

    async def empty(self, grace_s: float) -> int:
        """While it is draining, waits until no worker is left. Returns how many were still busy after the grace."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._emptied(), grace_s)
        if not self.room.draining:
            return 0
        n_busy = sum(tenant.busy for tenant in self.workers)
        for tenant in self.workers:
            tenant.stopping = True
        self._step()
        await self._emptied()
        return n_busy

    async def _emptied(self) -> None:
        while self.workers and self.room.draining:
            await self.stepped()

    async def close(self) -> None:
        self.set_draining(True)
        await self.empty(0.0)
        await cancel(*self._tasks)

    async def keep_time(self) -> NoReturn:
        """Steps as turns run out, and has a process ready whenever starting one takes no time from a load."""
        while True:
            self._step()
            if not self.room.draining and all(tenant.ready_s is not None for tenant in self.workers):
                await self._launcher.keep_standby()
            await asyncio.sleep(_TICK_S)

    async def follow_folder(self) -> NoReturn:
        failing = False
        while True:
            await asyncio.sleep(QUIET_S / 2)
            try:
                self.take_listing(await asyncio.to_thread(self.folder.scan, time.monotonic()))
                failing = False
            except OSError as error:
                if not failing:
                    log.warning("cannot read %s (%s): its models stay as they are", error.filename, error.strerror)
                failing = True

    async def follow_credentials(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CREDENTIALS_S)
            if outcomes.refusal or self.room.paused:
                await self._check_credentials()

    async def _check_credentials(self) -> None:
        """The host goes on with the credentials that it has while their files are bad, but a new worker cannot."""
        try:
            await asyncio.to_thread(self._launcher.check_credentials)
        except ConfigurationError as error:
            if not self.room.paused:
                log.error("loading no model until this is put right: %s", error.message)
            self.room.paused = True
        else:
            self.room.paused = False

    def take_listing(self, listing: Listing) -> None:
        for name, offer in listing.offers.items():
            model = self.room.models.setdefault(name, Model(name, offer.version))
            if model.withdrawn or offer != self.offers.get(name):
                self._take_offer(model, offer)
            model.loadable = name not in listing.unsettled
        for model in self.room.models.values():
            if model.name not in listing.offers and not model.withdrawn:
                log.info("%s is no longer offered", model.name)
                model.withdrawn = True
        self._step()

    def _take_offer(self, model: Model, offer: Offer) -> None:
        if offer.refusal:
            log.error("%s is refused: %s", model.name, offer.refusal)
        elif model.withdrawn or model.name not in self.offers:
            log.info("offering %s", model.name)
        elif model.version != offer.version:
            log.info("the files of %s have changed", model.name)
        self.offers[model.name], model.version, model.withdrawn = offer, offer.version, False
        model.forgive()
        if offer.refusal:
            self.room.fail(model, offer.refusal)
        elif self._hasher:
            self._hasher.add(offer)

    def _step(self) -> None:
        self._merge_wants()
        self.room.step(time.monotonic())
        for tenant in self.room.tenants:
            if tenant not in self.workers:
                self.workers[tenant] = Worker(self._launcher.take_berth(tenant.model.name))
                self._spawn(self._run(tenant, self.offers[tenant.model.name]))
            self._steer(tenant, self.workers[tenant])
        for model in list(self.room.models.values()):
            if model.withdrawn and not self.room.tenants_of(model):
                del self.room.models[model.name], self.offers[model.name]
            elif self._needs_trial(model):
                self._on_trial.add(model)
                self._spawn(self._try_out(model, self.offers[model.name]))
        self._next_step.set()
        self._next_step = asyncio.Event()

    def _merge_wants(self) -> None:
        by_model = defaultdict[str, list[hpb.Want]](list)
        for wants in self._wants.values():
            for want in wants:
                by_model[want.model].append(want)
        for name, model in self.room.models.items():
            wants = by_model.get(name, [])
            model.need = max((_NEEDS.get(want.need, Need.NONE) for want in wants), default=None)
            model.held_weights = frozenset(weights for want in wants for weights in want.held_weights)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _steer(self, tenant: Tenant, worker: Worker) -> None:
        if tenant.leaving and not worker.logged:
            log.info("unloading %s: %s", tenant.model.name, tenant.leaving)
        elif worker.logged and not tenant.leaving:
            log.info("keeping %s after all", tenant.model.name)
        worker.logged = tenant.leaving
        if worker.process is None:
            return
        if tenant.stopping and tenant.ready_s is None:
            worker.process.signal(signal.SIGKILL)
        elif tenant.stopping:
            worker.process.stop()
        elif tenant.should_drain != worker.told_to_drain:
            worker.told_to_drain = tenant.should_drain
            worker.process.order(drain=tenant.should_drain)

    async def _run(self, tenant: Tenant, offer: Offer) -> None:
        """A worker's whole life."""
        worker, name = self.workers[tenant], tenant.model.name
        log.info("loading %s", name)
        try:
            worker.process = process = await self._launcher.take_process()
        except OSError as error:
            ending = Ending(0, f"cannot start a process: {error.strerror}", Trouble.ACCIDENT)
        else:
            process.order(name=name, arguments=self._launcher.arguments(offer, worker.berth, len(self.offers)))
            async for news in process.news():
                self._take_news(tenant, worker, news)
            ending = await process.ending()
        if tenant.leaving:
            log.info("unloaded %s", name)
        else:
            log.error("%s %s: %s", name, "failed to load" if tenant.ready_s is None else "has ended", ending.reason)
            await self._check_credentials()
        self._launcher.give_back(self.workers.pop(tenant).berth)
        self.room.ended(tenant, time.monotonic(), **ending._asdict())
        self._step()

    def _take_news(self, tenant: Tenant, worker: Worker, news: News) -> None:
        worker.progress, tenant.is_draining = news.progress, news.draining and worker.told_to_drain
        if news.busy or tenant.busy:
            tenant.busy, tenant.used_s = news.busy, time.monotonic()
        if news.weights and tenant.ready_s is None:
            self.room.loaded(tenant, news.weights, time.monotonic())
            log.info("loaded %s in %.2f s, on port %d", tenant.model.name, tenant.model.load_s, worker.berth.port)
        self._step()

    def _needs_trial(self, model: Model) -> bool:
        is_open = model.proven != model.version and model not in self._on_trial and not model.failure
        return is_open and model.loadable and self.room.stale_tenant(model) is not None

    async def _try_out(self, model: Model, offer: Offer) -> None:
        """Checks a loaded model's new files, before a worker that serves is given up for them."""
        try:
            process = await Process.start()  # the one that stands by is for the load that follows
        except OSError as error:
            ending = Ending(1, f"cannot start a process: {error.strerror}", Trouble.ACCIDENT)
        else:
            process.order(try_out=str(offer.paths[0]))
            try:
                ending = await process.ending()
            finally:
                process.signal(signal.SIGKILL)
        self._on_trial.remove(model)
        if not ending.exit_code:
            model.proven = offer.version
        elif offer.version == model.version:
            log.error("%s keeps its worker, since its new files fail: %s", model.name, ending.reason)
            self.room.fail(model, ending.reason, ending.exit_code)
        self._step()
