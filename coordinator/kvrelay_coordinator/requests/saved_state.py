"""Saves a prompt's state for a client, and loads it again. Only here do state bytes pass through a coordinator."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from kvrelay.errors import (
    DeadlineExceededError,
    IncompatibleStateError,
    InvalidRequestError,
    TransferInterruptedError,
    from_rpc_error,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import fingerprint_digest
from kvrelay_common.process import cancel
from kvrelay_coordinator.core.cluster import catalog
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.attempt import Expected, disagreement
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.core.placement.queue import Ticket
from kvrelay_coordinator.fleet.fleet import Connection, Fleet, describe
from kvrelay_coordinator.requests.dispatcher import Dispatcher
from kvrelay_coordinator.requests.preparer import Prepared

T = TypeVar("T")

_CLIENT_STALL_S = 60.0
_BUSY_PAUSE_S = 0.05
_NOT_THE_FILES_FAULT = (Reason.PREEMPTED, Reason.DRAINING, Reason.NEIGHBOUR_RESET, Reason.STALE_LEASE)


async def _from_client(step: Awaitable[T]) -> T:
    """The call holds a slot, so a client that stalls must not keep it."""
    try:
        return await asyncio.wait_for(step, _CLIENT_STALL_S)
    except TimeoutError:
        raise DeadlineExceededError(f"the client moved no state for {_CLIENT_STALL_S:g} s") from None


def _damaged(detail: object) -> InvalidRequestError:
    return InvalidRequestError(f"the saved state is damaged: {detail}", field="state")


class SavedState:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, numbers: "itertools.count[int]") -> None:
        self._fleet, self._dispatcher, self._numbers = fleet, dispatcher, numbers

    @asynccontextmanager
    async def _slot(self, need: Need) -> AsyncIterator[tuple[Connection, wpb.Work, list[Any]]]:
        """A worker with room, the work for it, and a list for the calls that are to end with the block."""
        ticket = Ticket((next(self._numbers), 0), need)
        placing, calls, losses = self._dispatcher.enqueue(ticket), list[Any](), list[str]()

        def lost(detail: str) -> None:
            losses.append(detail)
            for call in calls:
                call.cancel()

        try:
            self._dispatcher.dispatch()
            placement = await placing
            # This goes at its client's pace, so no other request may wait for its prefix.
            self._dispatcher.queue.prefilled(placement, whole=False)
            view = placement.plan.decode
            work = wpb.Work(
                request_id=secrets.token_hex(12),
                coordinator_id=self._fleet.coordinator_id,
                fingerprint=view.fingerprint,
                cache_salt=need.prompt.salt,
                prompt=need.prompt.tokens.tolist(),
            )
            with (worker := self._fleet.connections[view.address]).watching(lost):
                yield worker, work, calls
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise from_rpc_error(error) from None
            raise TransferInterruptedError(f"the worker failed: {describe(error)}") from None
        except asyncio.CancelledError:
            if not losses:
                raise
            raise TransferInterruptedError(f"the worker failed: {losses[0]}") from None
        finally:
            for call in calls:
                call.cancel()
            self._dispatcher.abandon(ticket, placing)
            self._dispatcher.dispatch()

    async def save(self, need: Need, prepared: Prepared, write: Callable[[pb.StateRecord], Awaitable[None]]) -> None:
        while True:
            async with self._slot(need) as (worker, work, calls):
                work.last_turn_tokens = prepared.response.last_turn_tokens
                work.images.extend(prepared.images)
                calls.append(call := worker.stub.Prefill(wpb.PrefillRequest(work=work)))
                parts = worker.view.report.status.fingerprint
                header = pb.StateHeader(
                    model=need.pin.model, fingerprint=parts, cache_salt=work.cache_salt, tokens=work.prompt
                )
                unsent = [pb.StateRecord(header=header)]
                async for event in call:
                    if event.HasField("fault") and not (event.fault.reason == Reason.BUSY and unsent):
                        raise TransferInterruptedError(f"the worker stopped: {Fault.from_proto(event.fault)}")
                    if event.HasField("frame"):
                        if unsent:
                            await _from_client(write(unsent.pop()))
                        await _from_client(write(pb.StateRecord(frame=event.frame.SerializeToString())))
                    elif event.HasField("manifest"):
                        await _from_client(write(pb.StateRecord(manifest=event.manifest.SerializeToString())))
                        return
            await asyncio.sleep(_BUSY_PAUSE_S)

    def need_for(self, header: pb.StateHeader) -> Need:
        fingerprint = fingerprint_digest(header.fingerprint)
        known = [view for view in self._fleet.views if view.model]
        if not (equal := [view for view in known if view.fingerprint == fingerprint]):
            nearest = min(
                (catalog.differences(header.fingerprint, view.report.status.fingerprint) for view in known), key=len
            )
            raise IncompatibleStateError(
                f"no worker can use this state. The file and the nearest worker differ in {'; '.join(nearest)}",
                field="state",
            )
        context_tokens = max(view.report.context_tokens for view in equal)
        if not 0 < len(header.tokens) <= context_tokens:
            raise IncompatibleStateError(
                f"the state has {len(header.tokens)} tokens, and a worker takes 1 to {context_tokens}", field="state"
            )
        view = max(equal, key=lambda view: view.report.context_tokens)
        pin = catalog.Pin(view.model, view.weights, context_tokens, view.report.n_vocab)
        return Need(pin, PromptKeys(header.tokens, header.cache_salt), 1, local_only=True, fingerprint=fingerprint)

    async def load(self, need: Need, records: AsyncIterator[pb.StateRecord]) -> pb.LoadStateResponse:
        while True:
            async with self._slot(need) as (worker, work, calls):
                work.cold = True  # the file has every page, so the worker is to bring none of its own
                calls.append(lease := worker.stub.Decode())
                await lease.write(wpb.DecodeRequest(open=wpb.DecodeOpen(work=work, max_tokens=1)))
                events = aiter(lease)
                if grant := (await anext(events, wpb.DecodeResponse())).grant.lease:
                    calls.append(transfer := worker.stub.Transfer())
                    manifest = await _put(transfer, grant, records)
                    return await _commit(lease, events, grant, manifest, need, worker.view.id)
            await asyncio.sleep(_BUSY_PAUSE_S)


async def _put(transfer: Any, lease: bytes, records: AsyncIterator[pb.StateRecord]) -> wpb.StateSummary:
    """Sends the frames as STATE_PUT, and returns the file's manifest."""
    manifests: list[wpb.StateSummary] = []

    async def write() -> None:
        try:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the verdict says why
                while record := await _from_client(anext(records, None)):
                    if record.HasField("manifest"):
                        manifests.append(wpb.Manifest.FromString(record.manifest).state)
                        break
                    frame = wpb.TransferRequest.FromString(record.frame)
                    frame.lease, frame.op = lease, wpb.OP_STATE_PUT
                    await transfer.write(frame)
        except (DecodeError, DeadlineExceededError):
            pass  # the state then ends early, and the worker says so
        await transfer.done_writing()

    writing = asyncio.create_task(write())
    try:
        async for response in transfer:
            if response.HasField("fault"):
                fault = Fault.from_proto(response.fault)
                raise (
                    TransferInterruptedError(f"the worker stopped: {fault}")
                    if fault.reason in _NOT_THE_FILES_FAULT
                    else _damaged(fault)
                )
    finally:
        await cancel(writing)
    if not manifests:
        raise _damaged("it has no manifest")
    return manifests[0]


async def _commit(
    call: Any,
    events: AsyncIterator[wpb.DecodeResponse],
    lease: bytes,
    manifest: wpb.StateSummary,
    need: Need,
    worker: str,
) -> pb.LoadStateResponse:
    assert need.fingerprint is not None
    n_tokens = need.prompt.n_tokens
    expected = Expected.of(need.prompt, need.fingerprint)
    while (event := await anext(events, None)) and not event.HasField("fault"):
        if event.HasField("receipt"):
            if problem := disagreement(expected, lease, manifest, event.receipt):
                raise _damaged(problem)
            await call.write(wpb.DecodeRequest(commit=wpb.Commit()))
        elif event.HasField("committed"):
            if event.committed.cached_tokens < n_tokens:
                message = (
                    f"the state has {manifest.state_bytes} bytes, more than {worker} can cache: raise its --cache-ram"
                )
                raise IncompatibleStateError(message, field="state")
            return pb.LoadStateResponse(worker=worker, n_tokens=n_tokens, state_bytes=manifest.state_bytes)
    raise TransferInterruptedError(f"{worker} gave up the slot before the state was stored")
