"""What the sync and async clients share: which coordinator to call, when to call again, and with what."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import grpc

from kvrelay import _responses, types
from kvrelay._credentials import CredentialOptions, Credentials
from kvrelay.errors import (
    CancelledError,
    DeadlineExceededError,
    KvrelayError,
    RateLimitError,
    TransferInterruptedError,
    UnavailableError,
    from_rpc_error,
    is_transport_error,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay.v1.models_pb2_grpc import ModelServiceStub
from kvrelay.v1.operator_pb2_grpc import OperatorServiceStub, RequestServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_MAX_INTERRUPTIONS = 6
# A try that lasts longer than this had a connection, since an attempt at one is given up sooner.
_CONNECTED_S = 6.0
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Pings notice a coordinator that froze, while a long prefill keeps a healthy stream silent.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 4000),  # the time limit for one connection attempt
)


def split_addresses(address: str | Sequence[str]) -> list[str]:
    parts = address.split(",") if isinstance(address, str) else address
    addresses = [part.strip() for part in parts if part.strip()]
    if not addresses:
        raise ValueError("give at least one host:port")
    return addresses


def _stub(channel: Any) -> SimpleNamespace:
    """The methods of all a coordinator's services."""
    stubs = [
        kind(channel) for kind in (InferenceServiceStub, OperatorServiceStub, RequestServiceStub, ModelServiceStub)
    ]
    return SimpleNamespace(**{name: method for stub in stubs for name, method in vars(stub).items()})


class Coordinators:
    """A client's channels, one for each coordinator."""

    def __init__(self, api: Any, address: Any, connect_s: float, resume_s: float, options: CredentialOptions) -> None:
        """`api` is grpc or grpc.aio. The client closes the channels in `owned`."""
        credentials = Credentials(**options)
        if isinstance(address, api.Channel):
            if credentials.tls:
                raise ValueError("a channel of your own brings its own TLS")
            self.names, channels, self.owned = ["the given channel"], [credentials.authorize(address)], []
        else:
            self.names = split_addresses(address)
            channels = self.owned = [credentials.open(api, name, CHANNEL_OPTIONS) for name in self.names]
        self.stubs = [_stub(channel) for channel in channels]
        self.connect_s, self.resume_s, self.tls = connect_s, resume_s, credentials.tls
        # The one that answered last.
        self.preferred = 0

    def unavailable(self, details: str) -> UnavailableError:
        # A server that wants TLS, or a certificate, just hangs up.
        signs = ("socket closed", "reset by peer", "end of tcp stream", "broken pipe")
        hung_up = any(words in details.lower() for words in signs)
        hint = f" (does it need {'a client certificate' if self.tls else 'TLS'}?)" if hung_up else ""
        return UnavailableError(f"no coordinator answers at {', '.join(self.names)}: {details}{hint}")


class Redial:
    """One call, over as many connections as it takes."""

    def __init__(self, coordinators: Coordinators, timeout_s: float | None) -> None:
        self._coordinators, self._index = coordinators, coordinators.preferred
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._patience_s = coordinators.connect_s
        self._failing_since_s, self._failures, self._interruptions = 0.0, 0, 0
        self._failed_s = 0.0
        # How long it may still wait for its key's limits. Only a stream that has begun waits.
        self._limit_patience_s = 0.0

    @property
    def stub(self) -> Any:
        return self._coordinators.stubs[self._index]

    @property
    def timeout_s(self) -> float | None:
        return None if self._deadline_s is None else max(self._deadline_s - time.monotonic(), 0)

    def connected(self) -> None:
        self._coordinators.preferred = self._index
        self._patience_s, self._failures = self._coordinators.resume_s, 0
        self._limit_patience_s = self._coordinators.resume_s

    def failed(self, error: grpc.RpcError) -> float:
        """Returns how long to pause before the next try, or raises the typed error."""
        if not is_transport_error(error):
            typed = from_rpc_error(error)
            if isinstance(typed, RateLimitError) and 0 < typed.retry_after_s <= self._limit_patience_s:
                self._limit_patience_s -= typed.retry_after_s
                return typed.retry_after_s if self.timeout_s is None else min(typed.retry_after_s, self.timeout_s)
            # When a write crosses the server's refusal, grpc.aio reports this in place of the refusal.
            status_lost = error.code() is grpc.StatusCode.INTERNAL and error.details() == "Internal error from Core"
            self._interruptions += 1
            if (
                not (status_lost or isinstance(typed, TransferInterruptedError))
                or self._interruptions > _MAX_INTERRUPTIONS
            ):
                raise typed from None
            return random.uniform(0.1, 0.2) * 2.0**self._interruptions
        now_s, names = time.monotonic(), self._coordinators.names
        if self._failures and now_s - self._failed_s > _CONNECTED_S and self._interruptions < _MAX_INTERRUPTIONS:
            # It waited at a coordinator, as for a model to load. The others may have come back meanwhile.
            self._failures, self._interruptions = 0, self._interruptions + 1
        self._failed_s = now_s
        if not self._failures:
            self._failing_since_s = now_s
        self._failures += 1
        self._index = (self._index + 1) % len(names)
        if self.timeout_s == 0:
            raise DeadlineExceededError("the deadline passed while no coordinator answered") from None
        if self._failures % len(names):
            return 0.0
        if now_s - self._failing_since_s >= self._patience_s:
            raise self._coordinators.unavailable(error.details() or "") from None
        return random.uniform(0.05, 0.15)


class Switch:
    """Cancels a stream's current call, from any thread."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.call: Any = None

    def cancel(self) -> None:
        self.cancelled.set()
        if self.call is not None:
            self.call.cancel()


class Record:
    """All that one Generate has delivered, which is all that another coordinator needs to go on."""

    def __init__(self, request: pb.GenerateRequest, on_progress: Callable[[types.Progress], None] | None) -> None:
        self._request, self._on_progress = request, on_progress
        request.progress = on_progress is not None
        self._has_delta = False
        self.started: types.Started | None = None
        self.choices: list[types.Choice] = []
        self._mirostat_mu: dict[int, float] = {}

    @property
    def is_complete(self) -> bool:
        return self.started is not None and all(choice.finish_reason for choice in self.choices)

    def request(self) -> pb.GenerateRequest:
        """The request for all that has not been delivered."""
        if self.started:
            resume = self._request.resume
            resume.finished[:] = [choice.index for choice in self.choices if choice.finish_reason]
            for choice in self.choices:
                resume.delivered[choice.index].ids[:] = [] if choice.finish_reason else choice.tokens
                if choice.prompt_logprobs:
                    resume.prompt_logprobs[choice.index] = len(choice.prompt_logprobs)
            resume.mirostat_mu.update(self._mirostat_mu)
        return self._request

    def take(self, event: pb.GenerateResponse, redial: Redial) -> types.Delta | None:
        """Notes an event, and returns it if it is a delta."""
        kind = event.WhichOneof("event")
        if kind == "delta":
            delta, self._has_delta = _responses.delta(event.delta), True
            self.choices[delta.choice].add(delta)
            if delta.mirostat_mu is not None:
                self._mirostat_mu[delta.choice] = delta.mirostat_mu
            return delta
        if kind == "progress" and self._on_progress:
            self._on_progress(_responses.convert(types.Progress, event.progress))
        elif kind == "started":
            redial.connected()
            if not self._has_delta:  # until then, the model's weights may still be replaced
                self.started = _responses.convert(types.Started, event.started)
                self._request.resume.started.CopyFrom(event.started)
                count = len(self._request.prompts) * (self._request.n or 1)
                self.choices = [types.Choice(index) for index in range(count)]
        return None

    def completion(self, *, cancelled: bool = False) -> types.Completion:
        if self.started is None or not self.is_complete:
            if cancelled:
                raise CancelledError("the stream was cancelled")
            raise KvrelayError("the stream ended before its answer did")
        return types.Completion(self.started, self.choices)
