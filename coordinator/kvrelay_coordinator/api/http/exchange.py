"""One request and its response. The handler is cancelled, wherever it waits, if the client or the server leaves."""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Mapping
from contextlib import aclosing
from json.encoder import encode_basestring_ascii
from typing import Any, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.errors import KvrelayError, UnavailableError
from kvrelay_common.tracebacks import forget_frames
from kvrelay_coordinator.api.http import errors
from kvrelay_coordinator.api.http.body import Upload, Uploads
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.observe.record import REQUEST_ID_HEADER, client_request_id

log = logging.getLogger(__name__)

T = TypeVar("T")

PING_S = 1.0
COMMENT_PING = ": ping\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # else nginx holds the stream back
]

# ASCII, because some clients split a stream's lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def error_response(error: KvrelayError, headers: Mapping[str, str] | None = None, *, path: str = "") -> Response:
    """An error as a response, in the shape of the API that `path` belongs to."""
    return json_response(errors.body_on(path, error), error.http_status, {**errors.headers(error), **(headers or {})})


def event(value: object) -> str:
    return f"data: {encode(value)}\n\n"


def named_event(value: dict[str, Any]) -> str:
    return f"event: {value['type']}\n{event(value)}"


class EventTemplate:
    """Spells events that differ only in one string, many times faster than encoding each of them."""

    def __init__(self, build: Callable[[str], object]) -> None:
        """`build` gives the event's value for a string."""
        mark = secrets.token_hex(16)
        self._before, self._after = event(build(mark)).split(f'"{mark}"')

    def fill(self, text: str) -> str:
        return f"{self._before}{encode_basestring_ascii(text)}{self._after}"


class Dialect(Protocol):
    """How one API keeps a stream alive, and ends it in an error."""

    def ping(self) -> str: ...

    def failure(self, error: KvrelayError) -> str: ...


class Stream(Dialect, Protocol):
    """Server-sent events, as one API spells them."""

    def events(self) -> AsyncGenerator[str, None]: ...


class Exchange:
    """Runs one handler, and sends its response, its stream or its error."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, uploads: Uploads) -> None:
        self.request, self._send = Request(scope, receive), send
        self.upload = Upload(self.request, uploads)
        self._cutoff = asyncio.timeout(None)
        self._helpers: list[asyncio.Task[None]] = []
        self._running = self._spoke = self._has_begun = False
        self._stream: Dialect | None = None
        self._request_id = ""
        # Gives more headers for the response, whatever its status, at the moment when it starts.
        self.late_headers: Callable[[], Mapping[str, str]] = dict

    def name(self, request_id: str) -> None:
        """Puts the request's id into the response's headers, whatever its status."""
        self._request_id = request_id

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's SDKs read the first id, which is the client's own if it sent one, and Anthropic's the second."""
        given = client_request_id(self.request.headers.items())
        headers = {REQUEST_ID_HEADER: given or self._request_id, "request-id": self._request_id, **self.late_headers()}
        return [(name.encode(), value.encode()) for name, value in headers.items() if value]

    async def run(self, handler: "Handler") -> None:
        try:
            response = await self._handle(handler)
        except Exception as cause:
            error = self._explain(cause)
            forget_frames(cause)
            if self._stream:
                await self._write(self._stream.failure(error))
            response = (
                None if self._stream or self._has_begun else error_response(error, path=self.request.scope["path"])
            )
        if response is None:
            await self._send({"type": "http.response.body", "body": b""})
        else:
            response.raw_headers += self._own_headers()
            await response(self.request.scope, self.request.receive, self._send)

    async def _handle(self, handler: "Handler") -> Response | None:
        async with self._cutoff:
            self._running = True
            try:
                return await handler(self)
            finally:
                self._running = False
                self.upload.release()
                # A cancelled task keeps its frames, which hold this exchange, so it must not be kept here.
                while self._helpers:
                    self._helpers.pop().cancel()

    def _explain(self, cause: Exception) -> KvrelayError:
        if isinstance(cause, KvrelayError):
            return cause
        if self._cutoff.expired():  # if it was the client that left, nobody reads this
            return UnavailableError("the coordinator is stopping")
        log.error("request %s to %s failed", self._request_id or "-", self.request.scope["path"], exc_info=cause)
        return KvrelayError("the coordinator failed: see its log")

    def cut_off(self) -> None:
        if self._running and not self._cutoff.expired():
            self._cutoff.reschedule(0)

    async def read(self, reader: Callable[[Json], T]) -> T:
        """Waits for the body, and returns what `reader` makes of its values."""
        await self.upload.receive()
        self._helpers.append(asyncio.create_task(self._watch()))
        return await self.upload.read(reader)

    async def _watch(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.cut_off()

    @property
    def is_streaming(self) -> bool:
        return self._stream is not None

    async def begin(self, dialect: Dialect, events: str = "") -> None:
        """Starts the response as a stream, unless it has started, and sends these events."""
        if self._stream is None:
            headers = [*_STREAM_HEADERS, *self._own_headers()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._helpers.append(asyncio.create_task(self._ping()))
        self._stream = dialect
        if events:
            await self._write(events)

    async def stream(self, stream: Stream) -> None:
        await self.begin(stream)
        async with aclosing(stream.events()) as events:
            async for text in events:
                await self._write(text)

    async def send_json(self, parts: AsyncIterable[str]) -> None:
        """Sends a JSON body as it is made, and as fast as the client reads. Making it must raise no error."""
        headers = [(b"content-type", b"application/json"), *self._own_headers()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._has_begun = True
        async for text in parts:
            await self._write(text)

    def _write(self, events: str) -> Awaitable[None]:
        self._spoke = True
        return self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def _ping(self) -> None:
        """Keeps a silent stream alive. It is a task of its own, so that no token pays for a timer."""
        while True:
            self._spoke = False
            await asyncio.sleep(PING_S)
            if self._stream and not self._spoke:
                await self._write(self._stream.ping())


# Returns the response, or None after a stream.
Handler = Callable[[Exchange], Awaitable[Response | None]]


class Endpoint:
    """A handler as an ASGI application. Its exchanges are in `under_way` while they last."""

    def __init__(self, handler: Handler, under_way: set[Exchange], uploads: Uploads) -> None:
        self._handler, self._under_way, self._uploads = handler, under_way, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._under_way.add(exchange := Exchange(scope, receive, send, self._uploads))
        try:
            await exchange.run(self._handler)
        finally:
            self._under_way.remove(exchange)
