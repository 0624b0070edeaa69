"""The one request path. The gRPC and HTTP fronts only translate to and from it."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.observe import live
from kvrelay_coordinator.observe.observer import Observer
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.observe.rows import Json
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.job import Services
from kvrelay_coordinator.requests.kinds.generate import Generate
from kvrelay_coordinator.requests.kinds.load import Load, Records
from kvrelay_coordinator.requests.kinds.pool import Embed, Rerank
from kvrelay_coordinator.requests.kinds.save import Save, Write
from kvrelay_coordinator.requests.lifecycle import Lifecycle
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.preparer import Preparer
from kvrelay_coordinator.requests.status import describe_cluster

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans


class Generation:
    """An admitted request. Iterating gives its Progress and Delta events, or raises a KvrelayError."""

    def __init__(self, started: pb.Started, outbox: Outbox) -> None:
        self.started, self._outbox = started, outbox

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        """The next event. It is safe to cancel, as a timeout does: no event is lost."""
        if (event := await self._outbox.get()) is None:
            raise StopAsyncIteration
        return event


class Relay:
    """All that a front can ask of a coordinator, with one method for each kind of request."""

    def __init__(self, config: CoordinatorConfig, fleet: Fleet, spans: "Spans | None" = None) -> None:
        self.config, self._fleet = config, fleet
        self.observer = Observer(self.status, spans)
        self._preparer, dispatcher = Preparer(config, fleet), Dispatcher(fleet, config)
        self._services = Services(config, fleet, dispatcher, self._preparer, self.observer.metrics)
        self._queue, self._lifecycle = dispatcher.queue, Lifecycle(self._services)

    def stopping(self, grace_s: float) -> None:
        """Says when the fronts will cut requests off, so that those are not recorded as cancelled by their clients."""
        self.observer.cutoff_s = time.monotonic() + grace_s

    async def close(self) -> None:
        await self._lifecycle.close()

    @property
    def is_ready(self) -> bool:
        return any(view.ready for view in self._fleet.views)

    def models(self) -> list[pb.Model]:
        return catalog.list_models(self._fleet.views)

    def model(self, name: str) -> pb.Model | None:
        """The model that a name means, or None if it is too early to say. Raises as a request for it would."""
        return self._fleet.catalog.describe(name)

    def status(self) -> pb.GetStatusResponse:
        return describe_cluster(self._fleet, self._queue, self._services.counters, self._lifecycle.n_preparing)

    def live_view(self) -> Json:
        return live.describe(self.status(), self._fleet.views, self._queue, self.observer)

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        async def ask() -> pb.TokenizeResponse:
            given = {
                name: getattr(request, name) for name in ("add_special", "parse_special") if request.HasField(name)
            }
            asked = wpb.PrepareRequest(prompt=request.prompt, with_text=request.with_text, **given)
            prepared = await self._preparer.prepare(await self._preparer.bind(request.model), asked)
            return pb.TokenizeResponse(tokens=prepared.response.tokens, text=prepared.response.text)

        return await self._lifecycle.admit(ask)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        async def ask() -> pb.DetokenizeResponse:
            spelled = await self._preparer.spell(await self._preparer.bind(request.model), list(request.tokens))
            return pb.DetokenizeResponse(text=spelled.text, pieces=[token.piece for token in spelled.tokens])

        return await self._lifecycle.admit(ask)

    async def describe_model(self, request: pb.DescribeModelRequest) -> pb.DescribeModelResponse:
        async def ask() -> pb.DescribeModelResponse:
            return await self._preparer.describe(await self._preparer.bind(request.model))

        return await self._lifecycle.admit(ask)

    @asynccontextmanager
    async def generate(self, request: pb.GenerateRequest, record: Record) -> AsyncIterator[Generation]:
        """Entering raises whatever can be known before the first token. Leaving frees all that the request holds."""
        generate = Generate(self._services, record, request)
        async with self._lifecycle.start(generate):
            yield Generation(generate.started, generate.outbox)

    async def embed(self, request: pb.EmbedRequest, record: Record) -> pb.EmbedResponse:
        embed = Embed(self._services, record, request)
        await self._lifecycle.complete(embed)
        return embed.response

    async def rerank(self, request: pb.RerankRequest, record: Record) -> pb.RerankResponse:
        rerank = Rerank(self._services, record, request)
        await self._lifecycle.complete(rerank)
        return rerank.response

    async def save_state(self, request: pb.SaveStateRequest, write: Write, record: Record) -> None:
        await self._lifecycle.complete(Save(self._services, record, request, write))

    async def load_state(self, records: Records, record: Record) -> pb.LoadStateResponse:
        load = Load(self._services, record, await anext(records, pb.StateRecord()), records)
        await self._lifecycle.complete(load)
        return load.response
