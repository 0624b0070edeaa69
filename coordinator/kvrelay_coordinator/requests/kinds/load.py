"""LoadState: a client's saved state goes through the coordinator into a worker's cache, verified like a handoff."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvrelay.errors import DeadlineExceededError, IncompatibleStateError, InvalidRequestError, TransferInterruptedError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import fingerprint_digest
from kvrelay_common.process import cancel
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.attempt import Abort, Expected, disagreement
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.fleet import Connection
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.job import Job, Request, Services
from kvrelay_coordinator.requests.solo import SoloJob, from_client

Records = AsyncIterator[pb.StateRecord]

_NOT_THE_FILES_FAULT = {
    Reason.PREEMPTED,
    Reason.DRAINING,
    Reason.MODEL_CHANGED,
    Reason.LENDER_LOST,
    Reason.NEIGHBOUR_RESET,
    Reason.STALE_LEASE,
}


def _damaged(detail: object) -> InvalidRequestError:
    return InvalidRequestError(f"the saved state is damaged: {detail}", field="state")


class Load(Request):
    """Takes a file's first record, and the others as they come. Once it is complete, `response` is filled."""

    def __init__(self, services: Services, record: Record, first: pb.StateRecord, records: Records) -> None:
        if not first.HasField("header"):
            raise InvalidRequestError("saved state must start with its header", field="state")
        super().__init__(services, record, first.header.model)
        self._header, self._records, self.response = first.header, records, pb.LoadStateResponse()

    async def make_jobs(self) -> Sequence[Job]:
        header, views = self._header, self.services.fleet.views
        if any(host.offer(header.model) for host in self.services.fleet.hosts):
            await self.services.bind(self.record.key, header.model)
        await self.services.preparer.wait_for(lambda: any(view.ready for view in views) or None)
        fingerprint = fingerprint_digest(header.fingerprint)
        known = [view for view in views if view.model]
        equal = [view for view in known if view.fingerprint == fingerprint]
        newer = [view for view in known if _is_outdated(header.fingerprint, view.report.status.fingerprint)]
        if not (equal or newer):
            differences = (catalog.differences(header.fingerprint, view.report.status.fingerprint) for view in known)
            nearest = min(differences, key=len)
            message = f"no worker can use this state. The file and the nearest worker differ in {'; '.join(nearest)}"
            raise IncompatibleStateError(message, field="state")
        view = max(equal or newer, key=lambda view: view.context_tokens)
        if not 0 < len(header.tokens) <= view.context_tokens:
            message = f"the state has {len(header.tokens)} tokens, and a worker takes 1 to {view.context_tokens}"
            raise IncompatibleStateError(message, field="state")
        self.record.model = view.model
        binding = catalog.Binding(view.model, view.weights, view.context_tokens, view.report.n_vocab)
        keys = PromptKeys(header.tokens, header.cache_salt)
        demand = Demand(binding, keys, fingerprint=view.fingerprint, may_hand_off=False, caller=self.record.caller)
        if equal:
            return [_Loading(self, demand, self._records, self.response)]
        await _check_tokens(header, self._records)
        rebuilding = _Rebuilding(self, replace(demand, max_tokens=0), self.response)
        rebuilding.fall_back(Fault(Reason.OUTDATED_STATE, "the file's state is not in pages"), "")
        return [rebuilding]


def _is_outdated(saved: Mapping[str, str], current: Mapping[str, str]) -> bool:
    """Whether two fingerprints differ only in that the saved state was kept whole, and the worker's is in pages."""
    (family, _, rest), (current_family, _, current_rest) = (
        parts.get("layout", "").partition(",") for parts in (saved, current)
    )
    is_paged_now = family == "whole" != current_family and rest == current_rest
    return is_paged_now and {**saved, "layout": ""} == {**current, "layout": ""}


async def _check_tokens(header: pb.StateHeader, records: Records) -> None:
    """Reads a file to its end, and checks by its manifest that the header has the tokens that were saved."""
    if min(header.tokens) < 0:
        message = "the state's layout is outdated, and its prompt has images, which the file lacks: save it again"
        raise IncompatibleStateError(message, field="state")
    while (record := await from_client(anext(records, None))) and not record.HasField("manifest"):
        pass
    if record is None:
        raise _damaged("it has no manifest")
    try:
        manifest = wpb.Manifest.FromString(record.manifest).state
    except DecodeError:
        raise _damaged("its manifest cannot be read") from None
    keys = PromptKeys(header.tokens, header.cache_salt).under(fingerprint_digest(header.fingerprint))
    if manifest.last_page_key != keys.pages[-1]:
        raise _damaged("its header and its manifest differ in their tokens")


def _check_cached(committed: wpb.Committed, n_tokens: int, size: str, worker: str) -> None:
    if committed.cached_tokens < n_tokens:
        message = f"the state has {size}, more than {worker} can cache: raise its --cache-ram"
        raise IncompatibleStateError(message, field="state")


class _Rebuilding(SoloJob):
    """Has a worker evaluate a file's tokens, in place of loading their state."""

    def __init__(self, owner: Request, demand: Demand, response: pb.LoadStateResponse) -> None:
        super().__init__(owner, 0, demand)
        self._response = response

    async def run_on(self, worker: Connection, placement: Placement) -> None:
        with ExitStack() as calls:
            calls.callback((decode := worker.stub.Decode()).cancel)
            await decode.write(wpb.DecodeRequest(open=wpb.DecodeOpen(work=self.work(placement), local=True)))
            events = aiter(decode)
            while not (event := await _next_event(events)).HasField("committed"):
                pass
        name, n_tokens = worker.view.id, self.demand.prompt.n_tokens
        _check_cached(event.committed, n_tokens, f"{n_tokens} tokens", name)
        self._response.CopyFrom(pb.LoadStateResponse(worker=name, n_tokens=n_tokens, rebuilt=True))


class _Loading(SoloJob):
    def __init__(self, owner: Request, demand: Demand, records: Records, response: pb.LoadStateResponse) -> None:
        super().__init__(owner, 0, demand)
        self._records, self._response, self._has_read = records, response, False

    async def run_on(self, worker: Connection, placement: Placement) -> None:
        work = self.work(placement)
        work.cold, work.source_address = True, ""  # the file has every page, so the worker is to bring none of its own
        with ExitStack() as calls:
            calls.callback((decode := worker.stub.Decode()).cancel)
            await decode.write(wpb.DecodeRequest(open=wpb.DecodeOpen(work=work, max_tokens=1)))
            events = aiter(decode)
            if not (lease := (await _next_event(events)).grant.lease):
                raise Fault(Reason.BUSY, "it granted no slot")
            self._has_read = True
            calls.callback((transfer := worker.stub.Transfer()).cancel)
            manifest = await self._put(transfer, lease)
            while not (event := await _next_event(events)).HasField("receipt"):
                pass
            expected = Expected.of(self.demand.prompt, work.fingerprint)
            if problem := disagreement(expected, lease, manifest, event.receipt):
                raise _damaged(problem)
            await decode.write(wpb.DecodeRequest(commit=wpb.Commit()))
            while not (event := await _next_event(events)).HasField("committed"):
                pass
        name, n_tokens, state_bytes = worker.view.id, self.demand.prompt.n_tokens, manifest.state_bytes
        _check_cached(event.committed, n_tokens, f"{state_bytes} bytes", name)
        self._response.CopyFrom(pb.LoadStateResponse(worker=name, n_tokens=n_tokens, state_bytes=state_bytes))

    async def before_retry(self, abort: Abort) -> None:
        if self._has_read:  # only the client can send its file again
            raise TransferInterruptedError(f"the worker stopped: {abort.fault}")

    async def _put(self, transfer: Any, lease: bytes) -> wpb.StateSummary:
        """Sends the frames as STATE_PUT, and returns the file's manifest."""
        manifests: list[wpb.StateSummary] = []

        async def write() -> None:
            # If the state ends early, the worker's verdict says so.
            with suppress(grpc.RpcError, asyncio.InvalidStateError, DecodeError, DeadlineExceededError):
                while record := await from_client(anext(self._records, None)):
                    if record.HasField("manifest"):
                        manifests.append(wpb.Manifest.FromString(record.manifest).state)
                        break
                    frame = wpb.TransferRequest.FromString(record.frame)
                    frame.lease, frame.op = lease, wpb.OP_STATE_PUT
                    frame.ClearField("shared")  # a file has its bytes, and must not name a worker's memory
                    await transfer.write(frame)
            await transfer.done_writing()

        writing = asyncio.create_task(write())
        try:
            async for response in transfer:
                if response.HasField("fault"):
                    if response.fault.reason in _NOT_THE_FILES_FAULT:
                        raise Fault.from_proto(response.fault)
                    raise _damaged(Fault.from_proto(response.fault))
        finally:
            await cancel(writing)
        if not manifests:
            raise _damaged("it has no manifest")
        return manifests[0]


async def _next_event(events: AsyncIterator[wpb.DecodeResponse]) -> wpb.DecodeResponse:
    event = await anext(events, None)
    if event is None:
        raise Fault(Reason.DECODE_LOST, "the stream ended early")
    if event.HasField("fault"):
        raise Fault.from_proto(event.fault)
    return event
