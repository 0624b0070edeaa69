"""The two ways by which a Decode call's events reach its coordinator: in that call, or on a feed that many share.

Either way, what piles up while a message is being written shares the next.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Generic, Protocol, TypeVar

from kvrelay.v1 import worker_pb2 as wpb

Message = TypeVar("Message")

_MAX_TOKENS_PER_MESSAGE = 256


class Outlet(Protocol):
    def add_event(self, stream: int, event: wpb.DecodeResponse) -> None: ...

    def add_token(self, stream: int, token: wpb.Token) -> bool:
        """Returns whether it is the stream's first token in its message."""


class _Backlog(Generic[Message]):
    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._ready = asyncio.Event()
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def _append(self, message: Message) -> None:
        self._messages.append(message)
        self._ready.set()

    def close(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
        self._ready.set()

    async def messages(self) -> AsyncIterator[Message]:
        """Gives each message once it is asked for, and ends when the outlet is closed and empty."""
        while self._messages or not self.closed.done():
            if self._messages:
                yield self._messages.popleft()
            else:
                self._ready.clear()
                await self._ready.wait()


class CallOutlet(_Backlog[wpb.DecodeResponse]):
    """The responses of one Decode call."""

    def add_event(self, stream: int, event: wpb.DecodeResponse) -> None:
        self._append(event)

    def add_token(self, stream: int, token: wpb.Token) -> bool:
        joins = bool(self._messages) and 0 < len(self._messages[-1].tokens.tokens) < _MAX_TOKENS_PER_MESSAGE
        if not joins:
            self._append(wpb.DecodeResponse())
        self._messages[-1].tokens.tokens.append(token)
        return not joins


class Feed(_Backlog[wpb.FeedResponse]):
    """The responses of one Feed call. The tokens of a step reach the event loop together, and so share a message."""

    def __init__(self) -> None:
        super().__init__()
        # Those that have tokens in the last message.
        self._streams: set[int] = set()
        self._begin_message()  # the empty one that says that the feed is open

    def _begin_message(self) -> None:
        self._append(wpb.FeedResponse())
        self._streams.clear()

    def add_event(self, stream: int, event: wpb.DecodeResponse) -> None:
        # A message's events are read before its tokens.
        if not self._messages or stream in self._streams:
            self._begin_message()
        self._messages[-1].events.add(stream=stream, event=event)

    def add_token(self, stream: int, token: wpb.Token) -> bool:
        if not self._messages or len(self._messages[-1].streams) >= _MAX_TOKENS_PER_MESSAGE:
            self._begin_message()
        message, is_first = self._messages[-1], stream not in self._streams
        message.tokens.append(token)
        message.streams.append(stream)
        self._streams.add(stream)
        return is_first
