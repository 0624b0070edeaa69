"""A gRPC channel that follows a node's credentials through reloads, and cuts no call to do so."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from kvrelay._credentials import Credentials, Headers

_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class _Generation:
    """A channel with one set of credentials. gRPC would keep those for ever, even when it connects again."""

    def __init__(self, channel: Any, version: object) -> None:
        self.channel, self.version = channel, version
        self.n_calls = 0


class RenewingChannel:
    """Starts each call with the credentials of that moment. An earlier channel closes when its last call ends."""

    def __init__(self, credentials: Credentials, target: str, options: Sequence[tuple[str, object]], name: str) -> None:
        self._credentials = credentials
        self._open = functools.partial(credentials.open, grpc.aio, target, options, name)
        self._current = _Generation(self._open(), credentials.version)
        self._earlier: set[_Generation] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def _renewed(self) -> _Generation:
        if self._current.version is not self._credentials.version and not self._closed:
            earlier, self._current = self._current, _Generation(self._open(), self._credentials.version)
            self._earlier.add(earlier)
            self._close_if_unused(earlier)
        return self._current

    def _close_if_unused(self, generation: _Generation) -> None:
        if generation in self._earlier and not generation.n_calls:
            self._earlier.remove(generation)
            self._closing.add(task := asyncio.create_task(generation.channel.close()))
            task.add_done_callback(self._closing.discard)

    def _ended(self, generation: _Generation, _call: object) -> None:
        generation.n_calls -= 1
        self._close_if_unused(generation)

    def _method(self, kind: str, *method: Any, **codecs: Any) -> Callable[..., Any]:
        def start(*request: Any, metadata: Headers = (), **rest: Any) -> Any:
            generation = self._renewed()
            call = getattr(generation.channel, kind)(*method, **codecs)(*request, metadata=metadata, **rest)
            generation.n_calls += 1
            call.add_done_callback(functools.partial(self._ended, generation))
            return call

        return start

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._method, name) if name in _CALL_KINDS else getattr(self._renewed().channel, name)

    async def close(self, grace: float | None = None) -> None:
        self._closed = True
        generations, self._earlier = [self._current, *self._earlier], set()
        await asyncio.gather(*(generation.channel.close(grace) for generation in generations), *self._closing)

    async def __aenter__(self) -> "RenewingChannel":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
