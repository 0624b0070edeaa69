"""Asks the workers of a model for what needs its tokenizer, template or projector. Any of them can answer."""

import asyncio
import math
import random
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import grpc
from blake3 import blake3

from kvrelay.errors import AttemptsExhaustedError, InvalidRequestError, UnavailableError, from_rpc_error
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.chats import NO_PROJECTOR, images_in
from kvrelay_common.keys import NO_KEY, Key
from kvrelay_common.runs import has_long_run
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.fleet.fleet import Fleet, WorkerLostError
from kvrelay_coordinator.fleet.supply import Use
from kvrelay_coordinator.observe.record import waiting_for_worker
from kvrelay_coordinator.requests.images import load_images
from kvrelay_coordinator.requests.teams.sight import may_use
from kvrelay_coordinator.requests.waiting import LOOK_S, LoadWait, WeightsReplacedError, on_loading

if TYPE_CHECKING:
    from kvrelay.v1.worker_pb2_grpc import WorkerServiceAsyncStub

T = TypeVar("T")
_Start = Callable[["WorkerServiceAsyncStub", WorkerView], grpc.aio.UnaryUnaryCall[Any, T]]

_REMEMBERED_SUSPECTS = 1024


class Prepared(NamedTuple):
    """A prompt as workers evaluate it."""

    response: wpb.PrepareResponse
    images: list[wpb.Image]
    projector: str


def _is_current(view: WorkerView) -> bool:
    """Whether the worker knows every kind of prompt, and survives any. Those of the first release do neither."""
    return wpb.FEATURE_FULL_PROMPTS in view.report.features


def _new_field(request: wpb.PrepareRequest) -> str:
    """A field of the request that a worker of the first release would ignore or misread; empty if it has none."""
    chat = request.prompt.chat
    uses = {
        "prompt": request.prompt.WhichOneof("kind") in ("mixed", "infill"),
        "add_generation_prompt": chat.HasField("add_generation_prompt") and not chat.add_generation_prompt,
        "tool_choice": bool(chat.allowed_tools),
        "logit_bias": bool(request.text_bias),
        "with_text": request.with_text,
        "model": request.describe,
    }
    return next((field for field, used in uses.items() if used), "")


class Preparer:
    """Finds a worker to ask, and asks another if that one is lost, unless the request may be what ended it."""

    def __init__(self, config: CoordinatorConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        # Hashes of the prompts that may have ended a worker. Clients send a failed request again.
        self._suspects: OrderedDict[bytes, None] = OrderedDict()

    async def wait_for(self, look: Callable[[], T | None], model: str | None = None, *, key: Key = NO_KEY) -> T:
        """Waits until `look` finds something in the fleet, for at most --worker-wait.

        If a `model` is named, a host that offers it is asked to load it, and the time for that does not count.
        If none is, the error tells of the workers that `key` may see.
        """
        if (found := look()) is not None:
            return found
        fleet, load = self._fleet, LoadWait(self._config, self._fleet)
        since_s, reported_s = time.monotonic(), -math.inf
        with waiting_for_worker(), fleet.supply.using(Use(is_waiting=True)) as use:
            while (found := look()) is None:
                if model is not None and (label := fleet.catalog.label(model)) != use.model:
                    use.model = label
                    fleet.supply.refresh()
                now_s = time.monotonic()
                if (share := load.progress(use.model)) is not None:
                    since_s = now_s
                    if now_s - reported_s >= LOOK_S and (report := on_loading.get()):
                        reported_s = now_s
                        await report(pb.Progress(phase="loading", load_progress=share))
                        continue
                elif now_s - since_s >= self._config.worker_wait:
                    raise self._no_worker(model, key)
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_S):
                        await fleet.changed()
            return found

    def _no_worker(self, model: str | None, key: Key) -> UnavailableError:
        """It names only the members that could have the model, since a key may not know of the others."""
        fleet, label = self._fleet, self._fleet.catalog.label(model) if model is not None else ""
        workers = [
            view for view in fleet.views if view.model in ("", label) or (not model and may_use(key, view.model))
        ]
        hosts = [host for host in fleet.hosts if host.offer(label)]
        members: list[WorkerView | HostView] = [*workers[:8], *hosts[:8]]
        states = ", ".join(f"{member.id or member.address} is {member.state}" for member in members)
        wanted = f" for {model[:200]}" if model else ""
        within = f"within {self._config.worker_wait:g} s"
        return UnavailableError(f"no worker was ready {within}{wanted}: {states or 'no worker or host has it'}")

    async def _while_bound(self, binding: Binding, look: Callable[[], T | None]) -> T:
        """Waits as `wait_for` does. Raises WeightsReplacedError if only other weights have the model by now."""

        def look_or_give_up() -> T | None:
            if (found := look()) is None and self._fleet.catalog.is_replaced(binding):
                raise WeightsReplacedError
            return found

        return await self.wait_for(look_or_give_up, binding.model)

    async def prepare(self, binding: Binding, request: wpb.PrepareRequest) -> Prepared:
        """Has a worker turn the prompt into tokens. Cancelling this stops the worker's work."""
        files = await self._load_images(binding, request)

        def serves(view: WorkerView) -> bool:
            if files:
                return binding.reaches(view) and view.report.projector == request.projector
            return binding.covers(view)

        def start(stub: "WorkerServiceAsyncStub", view: WorkerView) -> grpc.aio.UnaryUnaryCall[Any, Any]:
            request.weights = view.weights
            return stub.Prepare(request)

        response: wpb.PrepareResponse = await self._ask_any(binding, serves, start, request)
        # An image without tokens became a line of text.
        made = zip(files, response.images, strict=True)
        images = [wpb.Image(file=file, tokens=tokens.ids) for file, tokens in made if tokens.ids]
        return Prepared(response, images, request.projector if images else "")

    async def describe(self, binding: Binding) -> pb.DescribeModelResponse:
        description = (await self.prepare(binding, wpb.PrepareRequest(describe=True))).response.description
        description.model = binding.model
        return description

    async def inputs(
        self, binding: Binding, inputs: Sequence[pb.Prompt], query: str | None = None, first_index: int = 0
    ) -> list[pb.TokenIds]:
        """The tokens of each input to embed; with a `query`, of each document joined to it."""
        request = wpb.PrepareInputsRequest(weights=binding.weights, inputs=inputs, query=query, first_index=first_index)
        response = await self._ask_any(binding, binding.covers, lambda stub, _: stub.PrepareInputs(request))
        return list(response.inputs)

    async def spell(self, binding: Binding, tokens: list[int]) -> wpb.SpellResponse:
        request = wpb.SpellRequest(weights=binding.weights, tokens=tokens)
        return await self._ask_any(binding, binding.covers, lambda stub, _: stub.Spell(request))

    async def _load_images(self, binding: Binding, request: wpb.PrepareRequest) -> list[bytes]:
        """The files of the images that are left once those which cannot be used have been rejected."""
        if not (images := images_in(request.prompt)):
            return []
        field = next((image.field for image in images if not image.in_tool_result), "")
        try:
            projector = await self._while_bound(binding, lambda: self._projector(binding, field))
        except InvalidRequestError:
            if field:
                raise
            for image in images:
                image.reject(NO_PROJECTOR)
            return []
        files = await load_images(images, self._config.image_hosts)
        request.projector = projector if files else ""
        return files

    def _projector(self, binding: Binding, field: str) -> str | None:
        views = self._fleet.views
        return catalog.projector(binding, views, field) if any(map(binding.covers, views)) else None

    async def _ask_any(
        self,
        binding: Binding,
        serves: Callable[[WorkerView], bool],
        start: _Start[T],
        request: wpb.PrepareRequest | None = None,
    ) -> T:
        old_workers_lost, loss = 0, ""
        for attempt in range(self._config.max_failures):
            if attempt:
                await asyncio.sleep(random.uniform(0, min(1, 0.05 * 2**attempt)))
            view = await self._while_bound(binding, lambda: self._choose(serves, request))
            worker = self._fleet.connections[view.address]
            was_current = _is_current(view)
            try:
                with self._fleet.supply.using(Use(binding.model, binding.weights)):
                    return await worker.ask(start(worker.stub, view))
            except grpc.aio.AioRpcError as error:
                raise from_rpc_error(error) from None
            except WorkerLostError as error:
                loss = str(error)
            if request is not None and not was_current:
                old_workers_lost += 1
                if old_workers_lost > 1 or has_long_run(request.prompt.SerializeToString()):
                    self._suspect(request)
        raise AttemptsExhaustedError(f"workers keep failing while they read this request: {loss}")

    def _choose(self, serves: Callable[[WorkerView], bool], request: wpb.PrepareRequest | None) -> WorkerView | None:
        """The worker to ask; None if none is ready."""
        serving = [view for view in self._fleet.views if serves(view)]
        ready = [view for view in serving if view.ready]
        current = [view for view in ready if _is_current(view)]
        if not current and request is not None and (refusal := self._unfit_for_old_workers(request)):
            if not serving or any(map(_is_current, serving)):
                return None
            raise InvalidRequestError(refusal.message, field=refusal.field)
        # Decode workers first: they define the model, should its workers have different chat templates.
        return min(
            current or ready, key=lambda view: (view.role == "prefill", view.slots_taken, random.random()), default=None
        )

    def _unfit_for_old_workers(self, request: wpb.PrepareRequest) -> pb.Error | None:
        if field := _new_field(request):
            return pb.Error(message=f"the model's workers are too old for this use of {field}", field=field)
        if self._suspects and _digest(request) in self._suspects:
            return pb.Error(
                message="a worker was lost while it read this prompt, so no other gets it. A very long run of like "
                "characters crashes the tokenizers of older workers: shorten it, or upgrade them",
                field="messages" if request.prompt.HasField("chat") else "prompt",
            )
        return None

    def _suspect(self, request: wpb.PrepareRequest) -> None:
        self._suspects[_digest(request)] = None
        if len(self._suspects) > _REMEMBERED_SUSPECTS:
            self._suspects.popitem(last=False)


def _digest(request: wpb.PrepareRequest) -> bytes:
    return blake3(request.prompt.SerializeToString()).digest()
