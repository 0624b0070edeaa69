"""The one request path. The gRPC and HTTP fronts only translate to and from it."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from blake3 import blake3

from kvrelay.errors import (
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.process import cancel
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle import validation
from kvrelay_coordinator.core.lifecycle.window import Window, window_of
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.observe import live
from kvrelay_coordinator.observe.observer import Observer
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.choice import Admitted, Choice, Counters
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.outbox import Outbox
from kvrelay_coordinator.requests.preparer import Preparer
from kvrelay_coordinator.requests.runner import Runner
from kvrelay_coordinator.requests.saved_state import SavedState
from kvrelay_coordinator.requests.status import describe_cluster

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans

log = logging.getLogger(__name__)


class Generation:
    """An admitted request. Iterating gives its Progress and Delta events, or raises a KvrelayError."""

    def __init__(self, started: pb.Started, outbox: Outbox) -> None:
        self.started, self._outbox = started, outbox

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        """Safe to cancel, as a timeout does: no event is lost."""
        if (event := await self._outbox.get()) is None:
            raise StopAsyncIteration
        return event


class Relay:
    def __init__(self, config: CoordinatorConfig, fleet: Fleet, spans: "Spans | None" = None) -> None:
        self._config, self._fleet = config, fleet
        self._dispatcher = Dispatcher(fleet, config)
        self._preparer = Preparer(config, fleet)
        self._counters = Counters()
        self.observer = Observer(self.status, spans)
        self._numbers = itertools.count()
        self._saved = SavedState(fleet, self._dispatcher, self._numbers)
        self._admitting = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await cancel(*self._tasks)

    @property
    def is_ready(self) -> bool:
        return any(view.ready for view in self._fleet.views)

    def models(self) -> list[pb.Model]:
        return catalog.list_models(self._fleet.views)

    def status(self) -> pb.GetStatusResponse:
        return describe_cluster(self._fleet, self._dispatcher.queue, self._counters, self._admitting)

    def live_view(self) -> live.Json:
        return live.describe(self.status(), self._fleet.views, self._dispatcher.queue, self.observer)

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        with self._admission():
            pin = await self._preparer.pin(request.model)
            options = {
                name: getattr(request, name) for name in ("add_special", "parse_special") if request.HasField(name)
            }
            prepared = await self._preparer.prepare(pin, wpb.PrepareRequest(prompt=request.prompt, **options))
        return pb.TokenizeResponse(tokens=prepared.response.tokens)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        with self._admission():
            spelled = await self._preparer.spell(await self._preparer.pin(request.model), list(request.tokens))
        return pb.DetokenizeResponse(text=spelled.text, pieces=[token.piece for token in spelled.tokens])

    async def save_state(
        self, request: pb.SaveStateRequest, write: Callable[[pb.StateRecord], Awaitable[None]]
    ) -> None:
        as_generate = pb.GenerateRequest(prompts=[request.prompt], cache_salt=request.cache_salt)
        validation.check_request(as_generate)
        with self._admission():
            pin = await self._preparer.pin(request.model)
            prepared = await self._preparer.prepare(pin, wpb.PrepareRequest(prompt=request.prompt))
            keys = PromptKeys(prepared.response.tokens, request.cache_salt)
            validation.token_budget(as_generate, request.prompt, keys.n_tokens, pin.context_tokens)
            need = Need(pin, keys, 1, local_only=True, projector=prepared.projector)
            validation.check_workers(need, self._fleet.views)
            await self._saved.save(need, prepared, write)

    async def load_state(self, records: AsyncIterator[pb.StateRecord]) -> pb.LoadStateResponse:
        first = await anext(records, pb.StateRecord())
        if not first.HasField("header"):
            raise InvalidRequestError("saved state must start with its header", field="state")
        with self._admission():
            await self._preparer.wait_for(lambda: self.is_ready or None)
            return await self._saved.load(self._saved.need_for(first.header), records)

    @asynccontextmanager
    async def generate(self, request: pb.GenerateRequest, record: Record) -> AsyncIterator[Generation]:
        """Entering raises whatever can be known before the first token. Leaving frees all that the request holds."""
        with self._admission():
            admitted, choices = await self._admit(request, record)
        record.tracers = {choice.index: choice.tracer for choice in choices}
        number = next(self._numbers)
        runners = [
            Runner(self._fleet, self._dispatcher, choice, number, self._config.max_failures) for choice in choices
        ]
        tasks: list[asyncio.Task[None]] = []
        try:
            self._dispatcher.dispatch()
            if runners and all(runner.is_queued for runner in runners):
                waiting = {ticket.order[0] for ticket in self._dispatcher.queue.waiting}
                if len(waiting) > self._config.max_queue and not request.HasField("resume"):
                    raise self._overloaded()
            self._counters.requests += 1
            for runner in runners:
                tasks.append(asyncio.create_task(self._run(runner)))
                self._tasks.add(tasks[-1])
                tasks[-1].add_done_callback(self._tasks.discard)
            yield Generation(admitted.started, admitted.outbox)
        finally:
            # A finished choice is left to close its streams in order.
            for runner, task in zip(runners, tasks, strict=False):
                if not runner.choice.finished:
                    task.cancel()
            for runner in runners:
                runner.leave_queue()
            self._dispatcher.dispatch()

    async def _run(self, runner: Runner) -> None:
        admitted = runner.choice.admitted
        try:
            await runner.run()
        except KvrelayError as error:
            admitted.outbox.fail(error)
        except Exception:
            log.exception("request %s failed", admitted.started.request_id)
            admitted.outbox.fail(KvrelayError("the coordinator failed: see its log"))

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(f"the queue is full: {self._config.max_queue} requests are waiting")

    @contextmanager
    def _admission(self) -> Iterator[None]:
        """Bounds the requests that are not in the queue yet, because they wait for a worker or its tokenizer."""
        slots = sum(view.report.status.slots for view in self._fleet.views if view.ready)
        if self._admitting >= self._config.max_queue + max(slots, 1):
            raise self._overloaded()
        self._admitting += 1
        try:
            yield
        finally:
            self._admitting -= 1

    async def _admit(self, request: pb.GenerateRequest, record: Record) -> tuple[Admitted, list[Choice]]:
        started_s = time.monotonic()
        validation.check_request(request)
        earlier = request.resume.started
        record.request_id = earlier.request_id or record.request_id
        model, weights = earlier.model or request.model, earlier.weights
        if request.decode_worker or request.prefill_worker:
            named = await self._preparer.wait_for(lambda: catalog.named_workers(request, self._fleet.views))
            model, weights = named.model, weights or named.weights
        pin = await self._preparer.pin(model, weights)
        record.model = pin.model
        validation.check_bias_tokens(request.sampling, pin.n_vocab)
        window = window_of(request.window, Window(self._config.window, self._config.keep), pin)
        started = pb.Started(request_id=record.request_id, model=pin.model, weights=pin.weights)
        if request.HasField("resume"):
            started.seed = earlier.seed
        else:
            # Small enough to survive JSON in any language.
            started.seed = request.sampling.seed if request.sampling.HasField("seed") else secrets.randbits(53)

        n = validation.choices_per_prompt(request)
        indexes = set(range(len(request.prompts) * n)) - set(request.resume.finished)
        outbox = Outbox(len(indexes), 1 + request.HasField("logprobs") + request.logprobs)
        meters = self.observer.metrics.meters(pin.model)
        admitted, choices = Admitted(request, started, started_s, outbox, self._counters, meters, window), []
        digest = blake3()
        for number, prompt in enumerate(request.prompts):
            prepared = await self._preparer.prepare(
                pin, wpb.PrepareRequest(prompt=prompt, constraint=request.constraint)
            )
            keys = PromptKeys(prepared.response.tokens, request.cache_salt)
            if window:
                max_tokens = validation.token_budget(
                    request, prompt, min(keys.n_tokens, window.size), max(pin.rotation_tokens, window.size + 1)
                )
            else:
                max_tokens = validation.token_budget(request, prompt, keys.n_tokens, pin.context_tokens)
            started.prompt_tokens.append(keys.n_tokens)
            digest.update(keys.under(pin.weights.encode()).pages[-1])
            for index in sorted(indexes.intersection(range(number * n, (number + 1) * n))):
                need = Need(
                    pin, keys, max_tokens, window_tokens=window.size if window else 0, projector=prepared.projector
                )
                need.decode_worker, need.prefill_worker = request.decode_worker, request.prefill_worker
                choices.append(Choice(admitted, index, need, prepared, n))
                if index in request.resume.delivered:
                    choices[-1].replay(
                        (await self._preparer.spell(pin, list(request.resume.delivered[index].ids))).tokens
                    )
                choices[-1].fit_window()
                validation.check_workers(need, self._fleet.views)
        started.prompts_digest = digest.hexdigest(16)
        if earlier.prompts_digest not in ("", started.prompts_digest):
            raise InvalidRequestError("the prompt is not the one that the broken stream had", field="resume")
        return admitted, choices
