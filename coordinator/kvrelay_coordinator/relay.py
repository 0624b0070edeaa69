"""The one request path. The gRPC and HTTP fronts only translate to and from it."""

import asyncio
import itertools
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from blake3 import blake3
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from kvrelay.errors import (
    AttemptsExhaustedError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    UnavailableError,
    from_rpc_error,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.process import cancel
from kvrelay_coordinator.choice import Admitted, Choice, Counters
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core import catalog, validation
from kvrelay_coordinator.core.catalog import Pin
from kvrelay_coordinator.core.need import Need
from kvrelay_coordinator.core.prompt import PromptKeys
from kvrelay_coordinator.dispatcher import Dispatcher
from kvrelay_coordinator.fleet import Fleet, WorkerLostError
from kvrelay_coordinator.outbox import Outbox
from kvrelay_coordinator.runner import Runner
from kvrelay_coordinator.saved_state import SavedState
from kvrelay_coordinator.status import describe_cluster

if TYPE_CHECKING:
    from kvrelay.v1.worker_pb2_grpc import WorkerServiceAsyncStub

log = logging.getLogger(__name__)
T = TypeVar("T")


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
    def __init__(self, config: CoordinatorConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._dispatcher = Dispatcher(fleet, config)
        self._counters = Counters()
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

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        with self._admission():
            pin = await self._pin(request.model)
            options = {
                name: getattr(request, name) for name in ("add_special", "parse_special") if request.HasField(name)
            }
            prepared = await self._prepare(pin, wpb.PrepareRequest(prompt=request.prompt, **options))
        return pb.TokenizeResponse(tokens=prepared.tokens)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        with self._admission():
            spelled = await self._spell(await self._pin(request.model), list(request.tokens))
        return pb.DetokenizeResponse(text=spelled.text, pieces=[token.piece for token in spelled.tokens])

    async def save_state(
        self, request: pb.SaveStateRequest, write: Callable[[pb.StateRecord], Awaitable[None]]
    ) -> None:
        as_generate = pb.GenerateRequest(prompts=[request.prompt], cache_salt=request.cache_salt)
        validation.check_request(as_generate)
        with self._admission():
            pin = await self._pin(request.model)
            prepared = await self._prepare(pin, wpb.PrepareRequest(prompt=request.prompt))
            validation.token_budget(as_generate, request.prompt, len(prepared.tokens), pin.context_tokens)
            need = Need(pin, PromptKeys(prepared.tokens, request.cache_salt), 1, local_only=True)
            await self._saved.save(need, prepared.last_turn_tokens, write)

    async def load_state(self, records: AsyncIterator[pb.StateRecord]) -> pb.LoadStateResponse:
        first = await anext(records, pb.StateRecord())
        if not first.HasField("header"):
            raise InvalidRequestError("saved state must start with its header", field="state")
        with self._admission():
            await self._wait_for(lambda: self.is_ready or None)
            return await self._saved.load(self._saved.need_for(first.header), records)

    @asynccontextmanager
    async def generate(self, request: pb.GenerateRequest) -> AsyncIterator[Generation]:
        """Entering raises whatever can be known before the first token. Leaving frees all that the request holds."""
        with self._admission():
            admitted, choices = await self._admit(request)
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

    async def _admit(self, request: pb.GenerateRequest) -> tuple[Admitted, list[Choice]]:
        started_s = time.monotonic()
        validation.check_request(request)
        earlier = request.resume.started
        pin = await self._pin(earlier.model or request.model, earlier.weights)
        validation.check_bias_tokens(request.sampling, pin.n_vocab)
        started = pb.Started(
            request_id=earlier.request_id or secrets.token_hex(12), model=pin.model, weights=pin.weights
        )
        if request.HasField("resume"):
            started.seed = earlier.seed
        else:
            # Small enough to survive JSON in any language.
            started.seed = request.sampling.seed if request.sampling.HasField("seed") else secrets.randbits(53)

        n = validation.choices_per_prompt(request)
        indexes = set(range(len(request.prompts) * n)) - set(request.resume.finished)
        outbox = Outbox(len(indexes), 1 + request.HasField("logprobs") + request.logprobs)
        admitted, choices = Admitted(request, started, started_s, outbox, self._counters), []
        digest = blake3()
        for number, prompt in enumerate(request.prompts):
            prepared = await self._prepare(pin, wpb.PrepareRequest(prompt=prompt, constraint=request.constraint))
            max_tokens = validation.token_budget(request, prompt, len(prepared.tokens), pin.context_tokens)
            started.prompt_tokens.append(len(prepared.tokens))
            keys = PromptKeys(prepared.tokens, request.cache_salt)
            digest.update(keys.under(pin.weights.encode()).pages[-1])
            for index in sorted(indexes.intersection(range(number * n, (number + 1) * n))):
                choices.append(Choice(admitted, index, Need(pin, keys, max_tokens), prepared, n))
                if index in request.resume.delivered:
                    choices[-1].replay((await self._spell(pin, list(request.resume.delivered[index].ids))).tokens)
        started.prompts_digest = digest.hexdigest(16)
        if earlier.prompts_digest not in ("", started.prompts_digest):
            raise InvalidRequestError("the prompt is not the one that the broken stream had", field="resume")
        return admitted, choices

    async def _pin(self, model: str, weights: str = "") -> Pin:
        return await self._wait_for(lambda: catalog.pin(model, weights, self._fleet.views))

    async def _wait_for(self, look: Callable[[], T | None]) -> T:
        try:
            async with asyncio.timeout(self._config.worker_wait):
                while (found := look()) is None:
                    await self._fleet.changed()
                return found
        except TimeoutError:
            states = ", ".join(f"{view.id or view.address} is {view.state}" for view in self._fleet.views[:8])
            raise UnavailableError(f"no worker was ready within {self._config.worker_wait:g} s: {states}") from None

    async def _prepare(self, pin: Pin, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
        request.weights = pin.weights
        return await self._ask_any(pin, lambda stub: stub.Prepare(request))

    async def _spell(self, pin: Pin, tokens: list[int]) -> wpb.SpellResponse:
        return await self._ask_any(pin, lambda stub: stub.Spell(wpb.SpellRequest(weights=pin.weights, tokens=tokens)))

    async def _ask_any(
        self, pin: Pin, start: Callable[["WorkerServiceAsyncStub"], grpc.aio.UnaryUnaryCall[Any, T]]
    ) -> T:
        async def ask() -> T:
            await self._pin(pin.model, pin.weights)
            # Decode workers first: they define the model, should its workers have different chat templates.
            view = min(
                (view for view in self._fleet.views if view.ready and pin.covers(view)),
                key=lambda view: (view.role == "prefill", view.slots_taken, random.random()),
            )
            worker = self._fleet.connections[view.address]
            return await worker.ask(start(worker.stub))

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
