"""A worker's life: listen, load, serve, and leave service."""

import asyncio
import dataclasses
import logging
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, NoReturn

from kvrelay.v1.operator_pb2_grpc import add_LinkServiceServicer_to_server, add_OperatorServiceServicer_to_server
from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import HEARTBEAT_S, MAX_MESSAGE_BYTES
from kvrelay_common.memory import keep_freed_memory
from kvrelay_common.network import Listener, split_address
from kvrelay_common.process import Announce, cancel, first_of
from kvrelay_common.security import Gate
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.errors import FileChangedError, ModelError, TooLargeError, UnfitError
from kvrelay_worker.helpers import Helpers
from kvrelay_worker.lending.borrower.group import Group, LenderLostError, LendersChangedError, check_settings
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.pooling.runtime import PoolingRuntime
from kvrelay_worker.rpc.operations import LinkService, OperatorService
from kvrelay_worker.rpc.service import WorkerService
from kvrelay_worker.rpc.standing import Standing
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler.thread import EngineThread
from kvrelay_worker.startup import succession
from kvrelay_worker.startup.assembly import Parts, assemble
from kvrelay_worker.transfer.links import Links

log = logging.getLogger(__name__)

# A worker that is told to stop is gone after the first, of which its streams have the second to move with their state.
_DRAIN_S, _MOVE_S = 5.0, 3.0
# An unfit worker stays only until the coordinators have heard why their streams must move.
_UNFIT_DRAIN_S = 1.0
# A load that failed with all its lenders is tried again after this long: they may have more room by then.
_RETRY_LOAD_S = 30.0
# Freed memory that is kept for the next frames.
_KEPT_HEAP_BYTES = 32 << 20
_SERVICES = ("kvrelay.v1.WorkerService", "kvrelay.v1.OperatorService", "kvrelay.v1.LinkService")

# Runs beside a worker that a host has started. When it returns, the worker stops.
Companion = Callable[[Standing], Coroutine[Any, Any, None]]


async def serve(
    config: WorkerConfig,
    stop: asyncio.Event,
    announce: Announce,
    parts: Parts | None = None,
    companion: Companion | None = None,
) -> None:
    """Runs a worker until `stop` is set. If its model's files or its lenders change, the process executes itself again.

    Raises ConfigurationError, ModelError or ListenError if the worker cannot start, and ModelError if its engine fails.
    """
    config.check_addresses()
    check_settings(config)
    # After each call into llama.cpp the engine thread has to win the GIL back. By default that can take 5 ms.
    sys.setswitchinterval(0.0005)
    keep_freed_memory(_KEPT_HEAP_BYTES)
    async with AsyncExitStack() as stack:
        helpers = Helpers()  # it forks, so it comes before gRPC and llama.cpp are first used
        stack.callback(helpers.close)
        worker = _Worker(config, parts or Parts(), helpers, succession.inherited())
        await worker.listen(stack, announce)
        legacy = await worker.run(stop, companion)
    if legacy and not stop.is_set():
        succession.start_successor(legacy)


class _Worker:
    """One loading of the model, and the servers around it."""

    def __init__(self, config: WorkerConfig, parts: Parts, helpers: Helpers, legacy: succession.Legacy | None) -> None:
        kept: dict[str, Any] = legacy.addresses if legacy else {}
        self._config = config = dataclasses.replace(config, **kept)
        self._parts, self._helpers, self._legacy, security = parts, helpers, legacy, config.security
        gate = Gate(lambda _, headers: security.admit_node(headers)) if security.node.token else None
        # A coordinator wraps a client's largest request in a little more.
        self._listener = Listener(config.listen, _SERVICES, 2 * MAX_MESSAGE_BYTES, tls=security.node_tls(), gate=gate)
        self._addresses = {"listen": self._listener.address}
        worker_id = config.id or f"{socket.gethostname()}:{split_address(self._listener.address)[1]}"
        self._standing = Standing(config, worker_id, self._listener.set_serving)
        self._thread, self._files = EngineThread(), FileWatch()
        self._lenders = Group(config, worker_id, self._standing.changed)
        self._standing.describe_lenders = self._lenders.describe
        if legacy:
            self._standing.draining = legacy.draining
            self._standing.served_models = dict.fromkeys(legacy.served_models)

    async def listen(self, stack: AsyncExitStack, announce: Announce) -> None:
        """Starts the servers, which `stack` stops."""
        config, standing, server = self._config, self._standing, self._listener.server
        service = WorkerService(standing, self._parts.encoder)
        add_WorkerServiceServicer_to_server(service, server)  # type: ignore[arg-type]
        add_OperatorServiceServicer_to_server(OperatorService(standing), server)  # type: ignore[arg-type]
        add_LinkServiceServicer_to_server(LinkService(standing, config.security.node), server)  # type: ignore[arg-type]
        self._lenders.start(self._legacy.lost_lenders if self._legacy else {})
        stack.push_async_callback(self._close_runtime)
        stack.push_async_callback(self._lenders.close)
        if config.metrics:
            from kvrelay_worker.rpc.metrics_listener import listening

            address = await stack.enter_async_context(listening(config.metrics, standing, config.security))
            self._addresses["metrics"] = address
            log.info("serving /metrics, /health and /ready on %s", address)
        await self._listener.set_serving(False)
        await server.start()
        stack.push_async_callback(self._listener.stop, None)
        if not self._legacy:
            announce(self._addresses)

    async def _close_runtime(self) -> None:
        if runtime := self._standing.runtime:
            await runtime.links.close()
            runtime.cache.close(_DRAIN_S)

    async def run(self, stop: asyncio.Event, companion: Companion | None) -> succession.Legacy | None:
        """Returns once it has left service; with a legacy if the model is to be loaded afresh."""
        config, standing = self._config, self._standing
        work = [self._load_and_serve(), self._watch_files(), stop.wait()]
        if config.rpc:
            work.append(self._lenders.watch(lambda: not standing.open_calls))
        if companion:
            work.append(companion(standing))
        if config.etcd:
            from kvrelay_worker.startup.registration import register

            work.append(register(config.etcd, standing.instance, config.advertise or self._listener.address))
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            for finished in await first_of(*tasks):
                finished.result()
            await self._shut_down("the worker is shutting down")
            return None
        except (FileChangedError, LenderLostError) as error:
            log.error("%s: leaving service, to load the model afresh", error)
            legacy = self._bequeath(error)
            reason = Reason.LENDER_LOST if isinstance(error, LenderLostError) else Reason.MODEL_CHANGED
            await self._give_up(Fault(reason, str(error)))
            return legacy
        except LendersChangedError as error:
            log.info("%s: leaving service, to load the model afresh", error)
            legacy = self._bequeath(error)
            await self._shut_down(str(error))
            return legacy
        except UnfitError as error:
            await self._give_up(Fault(Reason.ENGINE_FAILED, str(error)))
            raise ModelError(f"{error}: exiting, so that this worker can be started again") from None
        finally:
            await cancel(*tasks)

    def _bequeath(self, cause: Exception) -> succession.Legacy:
        files = sorted({*map(str, self._files.paths), *(self._legacy.files if self._legacy else ())})
        standing = self._standing
        return succession.Legacy(
            self._addresses,
            files,
            standing.draining,
            list(standing.served_models),
            files_changed=isinstance(cause, FileChangedError),
            lost_lenders=self._lenders.lost,
        )

    async def _await_remedy(self, error: ModelError, stamps: succession.Stamps) -> NoReturn:
        """After a failed load: raises the error, or waits until another try may succeed and raises what asks for it."""
        self._lenders.is_stalled = True
        if isinstance(error, TooLargeError) and (missing := self._lenders.missing):
            log.error("waiting for %s, since without: %s", ", ".join(missing), error)
            await asyncio.Event().wait()  # the group's watch ends it
        if not self._legacy:
            raise error
        log.error(
            "%s: waiting for the model's files%s to be put right", error, " or lenders" if self._config.rpc else ""
        )
        try:
            async with asyncio.timeout(_RETRY_LOAD_S if self._config.rpc else None):
                await succession.until_changed(self._legacy.files, stamps)
        except TimeoutError:
            raise LendersChangedError("the lenders may have room by now") from None
        raise FileChangedError("the model's files have changed again")

    async def _load_and_serve(self) -> None:
        """Raises what the engine thread ends with."""
        stamps = await succession.until_quiet(self._legacy) if self._legacy else []
        attach_lenders = await self._lenders.choose(is_first=not self._legacy)
        try:
            await self._load(attach_lenders)
        except ModelError as error:
            self._files.check()
            await self._await_remedy(error, stamps)
        assert self._standing.model is not None
        while not self._thread.ended.done():
            if self._standing.model.scheduler.watchdog.is_hopeless(time.monotonic()):
                self._lenders.check_hang()
                raise UnfitError("the engine has hung for good")
            await asyncio.wait([self._thread.ended], timeout=HEARTBEAT_S)
        self._thread.ended.result()

    async def _load(self, attach_lenders: Callable[[], None]) -> None:
        config, thread, standing, address = self._config, self._thread, self._standing, self._listener.address
        links = Links(config.zstd, config.security.node, shared_at=address if config.shared_memory else None)
        self._files.survive_truncation()

        def load() -> Runtime | PoolingRuntime:
            attach_lenders()
            return assemble(config, self._parts, self._helpers, thread, links, standing.dispatch, self._files)

        loaded = thread.start(load)
        await first_of(loaded, thread.ended)
        if not loaded.done():
            thread.ended.result()
        runtime = loaded.result()
        await standing.set_runtime(runtime)
        if isinstance(runtime, PoolingRuntime):
            log.info("serving %s on %s: %s", runtime.model_name, address, runtime.summary(config.threads))
            return
        engine = runtime.engine
        log.info(
            "serving %s on %s as %s: %s, %d threads, %d slots, %d tokens",
            *(runtime.model_name, address, config.role, ",".join(engine.weights.gpus) or "CPU"),
            *(config.threads, engine.slots, engine.pool_tokens),
        )

    async def _watch_files(self) -> NoReturn:
        """The engine thread checks them after each step. This is for when it is idle, or stopped by a truncation."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._files.check()

    async def _hand_back(self, why: Fault, move_s: float = 0.0) -> None:
        self._standing.stopping = True
        await self._standing.set_draining(True)
        await self._standing.hand_back(why, move_s)

    async def _shut_down(self, why: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                await self._hand_back(Fault(Reason.DRAINING, why), _MOVE_S)
                await self._standing.drained()
                self._thread.stop()
                if self._standing.model:
                    await asyncio.wait([self._thread.ended])

    async def _give_up(self, why: Fault) -> None:
        """Leaves without the engine thread's help."""
        await self._hand_back(why)
        self._thread.abandon(why)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._standing.calls_ended(), _UNFIT_DRAIN_S)
