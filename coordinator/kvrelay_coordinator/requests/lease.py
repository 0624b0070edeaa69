"""One Decode call, and so one leased slot. Its events come in the call itself, or on its worker's feed."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import grpc

from kvrelay.errors import from_rpc_error
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.network import describe_failure
from kvrelay_coordinator.fleet.connection import Connection, WorkerLostError


class Holder(Protocol):
    """Whoever acts on a lease's events."""

    def on_event(self, event: wpb.DecodeResponse) -> None:
        """Any event but tokens."""

    def on_tokens(self, tokens: Sequence[wpb.Token], now_s: float) -> None: ...

    def on_end(self, loss: str | None) -> None:
        """The call has ended: in order, or by this loss. It may be said more than once."""

    def on_error(self, error: Exception) -> None:
        """The worker found the request invalid, or one of the other methods raised."""


class Lease:
    """Opens the call at once. It tells `holder` what happens, until that is set to None. End it with `cancel`."""

    def __init__(self, worker: Connection, opening: wpb.DecodeOpen, holder: Holder) -> None:
        self.worker = worker
        self.holder: Holder | None = holder
        # The worker's name for it, from its grant.
        self._id = b""
        # A prompt's logprobs are large, and would hold up the tokens of the feed's other streams.
        self._feed = None if opening.HasField("prompt_logprobs") else worker.open_feed
        if self._feed:
            opening.feed, opening.stream = self._feed.name, self._feed.subscribe(self)
        self._stream = opening.stream
        self._commands: asyncio.Queue[wpb.DecodeRequest | None] = asyncio.Queue()
        self.send(wpb.DecodeRequest(open=opening))
        self._call = worker.stub.Decode()
        self._reader: asyncio.Task[None] | None = asyncio.create_task(self._read())
        self._writer: asyncio.Task[None] | None = asyncio.create_task(self._write())

    def send(self, command: wpb.DecodeRequest) -> None:
        self._commands.put_nowait(command)

    def give_back(self) -> None:
        """Closes the call in order, after the commands so far. It ends once the worker has freed the slot."""
        self._commands.put_nowait(None)

    async def close(self, timeout_s: float) -> None:
        """Gives the slot back, and waits for at most so long until it is free."""
        self.give_back()
        if self._reader:
            await asyncio.wait([self._reader], timeout=timeout_s)

    async def reset(self) -> None:
        """Has the worker clear the slot and prove it empty."""
        with suppress(WorkerLostError, grpc.aio.AioRpcError):  # the end of the lease resets the slot too
            await self.worker.ask(self.worker.stub.ResetSlot(wpb.ResetSlotRequest(lease=self._id)))

    def cancel(self) -> None:
        """Ends the call, whatever its state."""
        self.holder = None
        if self._feed:
            self._feed.unsubscribe(self._stream)
            self._feed = None
        self._call.cancel()
        for task in filter(None, (self._reader, self._writer)):
            task.cancel()
        # A cancelled task's error refers back to this lease, which would keep its prompt alive in a cycle.
        self._reader = self._writer = None

    def take_event(self, event: wpb.DecodeResponse) -> None:
        if event.HasField("grant"):
            self._id = event.grant.lease
        if holder := self.holder:
            try:
                holder.on_event(event)
            except Exception as error:
                holder.on_error(error)

    def take_tokens(self, tokens: Sequence[wpb.Token], now_s: float) -> None:
        if holder := self.holder:
            try:
                holder.on_tokens(tokens, now_s)
            except Exception as error:
                holder.on_error(error)

    def take_loss(self, detail: str | None) -> None:
        if holder := self.holder:
            try:
                holder.on_end(detail)
            except Exception as error:
                holder.on_error(error)

    async def _write(self) -> None:
        """Sends the commands, until None. If the call fails, its reader finds out why."""
        with suppress(grpc.RpcError, asyncio.InvalidStateError, grpc.aio.InternalError):
            while command := await self._commands.get():
                await self._call.write(command)
            await self._call.done_writing()

    async def _read(self) -> None:
        try:
            with self.worker.watching(self.take_loss):
                async for event in self._call:
                    if event.HasField("tokens"):
                        self.take_tokens(event.tokens.tokens, time.monotonic())
                    else:
                        self.take_event(event)
            self.take_loss(None)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                self.take_loss(describe_failure(error))
            elif self.holder:
                self.holder.on_error(from_rpc_error(error))
