"""The one call on which a worker sends the events of all its streams, so that a step's tokens share a message."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import grpc

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.network import describe_failure

if TYPE_CHECKING:
    from kvrelay.v1.worker_pb2_grpc import WorkerServiceAsyncStub


class Subscriber(Protocol):
    """The reader of one stream. Its methods must not raise, since that would end every stream of the feed."""

    def take_event(self, event: wpb.DecodeResponse) -> None: ...

    def take_tokens(self, tokens: Sequence[wpb.Token], now_s: float) -> None: ...

    def take_loss(self, detail: str) -> None: ...


class Feed:
    """One Feed call. Once it has ended, so have its streams, and only a new one can take others."""

    def __init__(self, stub: "WorkerServiceAsyncStub") -> None:
        self.name = secrets.token_bytes(16)
        self.is_open = False
        self._subscribers: dict[int, Subscriber] = {}
        self._numbers = itertools.count(1)
        self.reading = asyncio.create_task(self._read(stub))

    def subscribe(self, subscriber: Subscriber) -> int:
        """Returns the number that the stream's DecodeOpen is to give."""
        stream = next(self._numbers)
        self._subscribers[stream] = subscriber
        return stream

    def unsubscribe(self, stream: int) -> None:
        del self._subscribers[stream]

    async def _read(self, stub: "WorkerServiceAsyncStub") -> None:
        call, detail = stub.Feed(wpb.FeedRequest(feed=self.name)), "its feed ended"
        try:
            async for response in call:
                self.is_open = True
                self._share_out(response)
        except grpc.aio.AioRpcError as error:
            detail = describe_failure(error)
        finally:
            self.is_open = False
            call.cancel()
            for subscriber in list(self._subscribers.values()):
                subscriber.take_loss(detail)

    def _share_out(self, response: wpb.FeedResponse) -> None:
        """What was under way when a stream unsubscribed is dropped."""
        subscribers, now_s = self._subscribers, time.monotonic()
        for entry in response.events:
            if subscriber := subscribers.get(entry.stream):
                subscriber.take_event(entry.event)
        for stream, token in zip(response.streams, response.tokens, strict=True):
            if subscriber := subscribers.get(stream):
                subscriber.take_tokens((token,), now_s)
