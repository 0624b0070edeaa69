"""Asks the workers of a model for what needs its tokenizer, template or projector. Any of them can answer."""

import asyncio
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import grpc
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from kvrelay.errors import AttemptsExhaustedError, UnavailableError, from_rpc_error
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.chats import image_parts
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.catalog import Pin
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.fleet.fleet import Fleet, WorkerLostError
from kvrelay_coordinator.requests.images import load_images

if TYPE_CHECKING:
    from kvrelay.v1.worker_pb2_grpc import WorkerServiceAsyncStub

T = TypeVar("T")


class Prepared(NamedTuple):
    response: wpb.PrepareResponse
    images: list[wpb.Image]
    projector: str


class Preparer:
    def __init__(self, config: CoordinatorConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet

    async def wait_for(self, look: Callable[[], T | None]) -> T:
        try:
            async with asyncio.timeout(self._config.worker_wait):
                while (found := look()) is None:
                    await self._fleet.changed()
                return found
        except TimeoutError:
            states = ", ".join(f"{view.id or view.address} is {view.state}" for view in self._fleet.views[:8])
            raise UnavailableError(f"no worker was ready within {self._config.worker_wait:g} s: {states}") from None

    async def pin(self, model: str, weights: str = "") -> Pin:
        return await self.wait_for(lambda: self._fleet.catalog.bind(model, weights))

    async def prepare(self, pin: Pin, request: wpb.PrepareRequest) -> Prepared:
        files: list[bytes] = []
        if field := next((field for field, _ in image_parts(request.prompt)), ""):
            request.projector = await self.wait_for(lambda: catalog.projector(pin, self._fleet.views, field))
            files = await load_images(request.prompt, self._config.image_hosts)

        def able(view: WorkerView) -> bool:
            return pin.reaches(view) and view.report.projector == request.projector if files else pin.covers(view)

        def start(stub: "WorkerServiceAsyncStub", view: WorkerView) -> grpc.aio.UnaryUnaryCall[Any, Any]:
            request.weights = view.weights
            return stub.Prepare(request)

        response: wpb.PrepareResponse = await self._ask_any(able, start)
        images = [wpb.Image(file=file, tokens=made.ids) for file, made in zip(files, response.images, strict=True)]
        return Prepared(response, images, request.projector)

    async def spell(self, pin: Pin, tokens: list[int]) -> wpb.SpellResponse:
        request = wpb.SpellRequest(weights=pin.weights, tokens=tokens)
        return await self._ask_any(pin.covers, lambda stub, _: stub.Spell(request))

    async def _ask_any(
        self,
        able: Callable[[WorkerView], bool],
        start: Callable[["WorkerServiceAsyncStub", WorkerView], grpc.aio.UnaryUnaryCall[Any, T]],
    ) -> T:
        async def ask() -> T:
            ready = await self.wait_for(
                lambda: [view for view in self._fleet.views if view.ready and able(view)] or None
            )
            # Decode workers first: they define the model, should its workers have different chat templates.
            view = min(ready, key=lambda view: (view.role == "prefill", view.slots_taken, random.random()))
            worker = self._fleet.connections[view.address]
            return await worker.ask(start(worker.stub, view))

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(WorkerLostError),
            stop=stop_after_attempt(self._config.max_failures),
            wait=wait_random_exponential(multiplier=0.05, max=1),
            reraise=True,
        )
        try:
            return await retrying(ask)
        except WorkerLostError as error:
            raise AttemptsExhaustedError(f"workers keep failing while they read this request: {error}") from None
        except grpc.aio.AioRpcError as error:
            raise from_rpc_error(error) from None
