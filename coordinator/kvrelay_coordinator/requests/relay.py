"""The one request path, where a key's rules are enforced. The gRPC and HTTP fronts only translate to and from it."""

import copy
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kvrelay.errors import RequestTooLargeError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.keys import ANYONE, Caller
from kvrelay_common.logs import fields
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.observe import live
from kvrelay_coordinator.observe.observer import Observer
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.observe.rows import Json, request_info
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.job import Request, Services
from kvrelay_coordinator.requests.kinds.generate import Generate
from kvrelay_coordinator.requests.kinds.load import Load, Records
from kvrelay_coordinator.requests.kinds.pool import Embed, Rerank
from kvrelay_coordinator.requests.kinds.save import Save, Write
from kvrelay_coordinator.requests.lifecycle import Lifecycle
from kvrelay_coordinator.requests.offers import describe_models
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.preparer import Preparer
from kvrelay_coordinator.requests.slices import in_slices
from kvrelay_coordinator.requests.status import describe_cluster
from kvrelay_coordinator.requests.teams import rules, sight
from kvrelay_coordinator.requests.teams.quotas import Quotas, Standing

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans


log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker spells them in one message, and reading that holds the event loop.
MAX_DETOKENIZED = 1 << 21


class Generation:
    """An admitted request. Iterating gives its Progress and Delta events, or raises a KvrelayError.

    If it is bound again before its first Delta, `started` changes, and comes as an event too.
    """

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
    """All that a front can ask of a coordinator, with one method for each kind of request.

    A front calls `serving` first. Every answer is then within the rules of that caller's key.
    """

    def __init__(self, config: CoordinatorConfig, fleet: Fleet, spans: "Spans | None" = None) -> None:
        self.config, self._fleet, self.caller = config, fleet, ANYONE
        # For an operator's loads and unloads. Whoever uses it checks the credential.
        self.supply = fleet.supply
        self.observer = Observer(self.status, config.security, spans)
        self._preparer, dispatcher = Preparer(config, fleet), Dispatcher(fleet, config)
        metrics = self.observer.metrics
        self._services = Services(config, fleet, dispatcher, self._preparer, metrics, Quotas(metrics.keys))
        self._queue, self._lifecycle = dispatcher.queue, Lifecycle(self._services)

    def serving(self, caller: Caller) -> Self:
        """The same relay, on behalf of one caller."""
        relay = copy.copy(self)
        relay.caller = replace(caller, key=sight.following_aliases(caller.key, self._fleet.catalog))
        return relay

    def watch(
        self, api: str, headers: Sequence[tuple[str, Any]], deadline_s: float | None = None
    ) -> AbstractContextManager[Record]:
        """A record for the caller's request that runs in the block."""
        return self.observer.watch(api, headers, deadline_s, self.caller)

    def stopping(self, grace_s: float) -> None:
        """Says when the fronts will cut requests off, so that those are not recorded as cancelled by their clients."""
        self.observer.cutoff_s = time.monotonic() + grace_s

    async def close(self) -> None:
        await self._lifecycle.close()

    @property
    def is_ready(self) -> bool:
        return self._fleet.catalog.takes_requests

    def models(self) -> list[pb.Model]:
        return sight.own_models(self.caller.key, describe_models(self._fleet))

    def model(self, name: str) -> pb.Model | None:
        """The model that a name means, or None if it is too early to say. Raises as a request for it would."""
        own_name = self._services.own_name(self.caller.key, name)
        return None if own_name is None else self._fleet.catalog.describe(own_name)

    def status(self) -> pb.GetStatusResponse:
        whole = describe_cluster(self._fleet, self._queue, self._services.counters, self._lifecycle.n_preparing)
        return sight.own_status(self.caller.key, whole)

    def live_view(self) -> Json:
        views = sight.own_workers(self.caller.key, self._fleet.views)
        return live.describe(self.status(), views, self._queue, self.observer, self.caller)

    def standings(self) -> dict[str, Standing]:
        return self._services.quotas.standings(self.caller.key)

    def requests(self) -> list[opb.RequestInfo]:
        now_s = time.monotonic()
        return [request_info(record, now_s) for record in self.observer.running_for(self.caller)]

    def cancel(self, wanted: str) -> list[opb.RequestInfo]:
        """Cancels the requests that have this id, or whose answers have, and returns them. A key reaches its own."""
        caller, now_s = self.caller, time.monotonic()
        found = [
            record
            for record in self.observer.running
            if (caller.is_operator or record.caller == caller.id) and record.is_called(wanted)
        ]
        for record in found:
            log.info("request %s is cancelled", record.request_id, extra=fields(by=caller.key.name, **record.labels))
            record.cancel(f"the request was cancelled by {'an operator' if caller.is_operator else 'its own key'}")
        return [request_info(record, now_s) for record in found]

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        given = {name: getattr(request, name) for name in ("add_special", "parse_special") if request.HasField(name)}
        asked = wpb.PrepareRequest(prompt=request.prompt, with_text=request.with_text, **given)
        prepared = await self._ask(request.model, lambda binding: self._preparer.prepare(binding, asked))
        response = pb.TokenizeResponse(text=prepared.response.text)
        async for tokens in in_slices(prepared.response.tokens):
            response.tokens.extend(tokens)
        return response

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        if len(request.tokens) > MAX_DETOKENIZED:
            raise RequestTooLargeError(f"tokens has more than {MAX_DETOKENIZED} entries: split it", field="tokens")
        spelled = await self._ask(request.model, lambda binding: self._preparer.spell(binding, list(request.tokens)))
        response = pb.DetokenizeResponse(text=spelled.text)
        async for tokens in in_slices(spelled.tokens):
            response.pieces.extend(token.piece for token in tokens)
        return response

    async def describe_model(self, request: pb.DescribeModelRequest) -> pb.DescribeModelResponse:
        return await self._ask(request.model, self._preparer.describe)

    async def _ask(self, model: str, ask: Callable[[catalog.Binding], Awaitable[T]]) -> T:
        """Runs a request that needs a model's worker, but no slot. It does not count against a key's limits."""

        async def bound() -> T:
            return await ask(await self._services.bind(self.caller.key, model))

        return await self._lifecycle.admit(bound, priority=self.caller.key.priority or 0, model=model)

    @asynccontextmanager
    async def generate(self, request: pb.GenerateRequest, record: Record) -> AsyncIterator[Generation]:
        """Entering raises whatever can be known before the first token. Leaving frees all that the request holds."""
        rules.confine(record.key, request)
        generate = Generate(self._services, record, request)
        with self._within_limits(generate):
            async with self._lifecycle.start(generate):
                yield Generation(generate.started, generate.outbox)

    async def embed(self, request: pb.EmbedRequest, record: Record) -> pb.EmbedResponse:
        request.priority = rules.priority(record.key, request)
        await self._complete(embed := Embed(self._services, record, request))
        return embed.response

    async def rerank(self, request: pb.RerankRequest, record: Record) -> pb.RerankResponse:
        request.priority = rules.priority(record.key, request)
        await self._complete(rerank := Rerank(self._services, record, request))
        return rerank.response

    async def save_state(self, request: pb.SaveStateRequest, write: Write, record: Record) -> None:
        request.cache_salt = rules.cache_salt(record.key, request.cache_salt)
        save = Save(self._services, record, request, write)
        save.priority = record.key.priority or 0
        await self._complete(save)

    async def load_state(self, records: Records, record: Record) -> pb.LoadStateResponse:
        """For operators alone, so no key's rules apply: the state goes into the cache that its file's salt names."""
        load = Load(self._services, record, await anext(records, pb.StateRecord()), records)
        await self._lifecycle.complete(load)
        return load.response

    async def _complete(self, request: Request) -> None:
        with self._within_limits(request):
            await self._lifecycle.complete(request)

    def _within_limits(self, request: Request) -> AbstractContextManager[None]:
        request.record.priority = request.priority
        request.name_model()  # for the list of requests while it waits for a worker, and for a refusal's log line
        return self._services.quotas.hold(request.record, request.n_jobs, is_resumed=request.is_resumed)
