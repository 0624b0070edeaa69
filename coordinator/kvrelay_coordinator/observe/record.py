"""What is known of one request, from its first byte to its outcome."""

import asyncio
import itertools
import math
import re
import secrets
import string
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

from kvrelay.errors import CancelledError, KvrelayError
from kvrelay_common.keys import NO_KEY, Key
from kvrelay_coordinator.core.lifecycle.timeline import Span, Timeline
from kvrelay_coordinator.core.lifecycle.tracing import Tracer

OK, _FAILED = "ok", "failed"
ENDINGS = (OK, CancelledError.code, _FAILED)
REQUEST_ID_HEADER = "x-request-id"
_MAX_ID_CHARACTERS = 200
# The timeline of the request that the running task is preparing.
preparing: ContextVar[Timeline | None] = ContextVar("preparing", default=None)


@contextmanager
def waiting_for_worker() -> Iterator[None]:
    """Counts the block as "queue" for the request that is being prepared."""
    if timeline := preparing.get():
        timeline.enter("queue", "", time.monotonic())
    yield
    # A wait that fails ends the request, in this phase.
    if timeline:
        timeline.enter("tokenize", "", time.monotonic())


def client_request_id(headers: Iterable[tuple[str, Any]]) -> str:
    """The id that a client gave its request, as one word of ASCII, so that it is safe in a log line and a header."""
    given = next((value for name, value in headers if name == REQUEST_ID_HEADER), "")
    return quote(given[:_MAX_ID_CHARACTERS], string.punctuation, "latin-1", "replace")[:_MAX_ID_CHARACTERS]


class UsedTokens(NamedTuple):
    """As an answer's `usage` counts them."""

    prompt: int
    # Among the prompt's.
    cached: int
    generated: int


@dataclass(eq=False)
class Record:
    """The counts, times and outcome of a request. It holds nothing of the request's body."""

    api: str
    # The W3C headers by which a caller's trace goes on here.
    trace_headers: dict[str, str] = field(default_factory=dict)
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    started_unix_s: float = field(default_factory=time.time)
    # Until the request is admitted. From there each job has its own.
    timeline: Timeline = field(default_factory=lambda: Timeline(time.monotonic()))
    # The cluster's name for the model, never the client's.
    model: str = ""
    # The id of the Caller who sent it, for fair shares. It is never shown.
    caller: str = ""
    key: Key = NO_KEY
    client_request_id: str = ""
    priority: int = 0
    # By job. Empty until the request is admitted.
    tracers: dict[int, Tracer] = field(default_factory=dict)
    # The indexes of one job for each prompt, since choices that share a prompt count it once.
    prompt_jobs: list[int] = field(default_factory=list)
    # The front's task, while the request runs, and why it was cancelled, if not by its own client.
    task: asyncio.Task[Any] | None = None
    cancellation: str = ""
    # OK, or an error's code. Empty while the request runs.
    outcome: str = ""
    ended_s: float | None = None

    @property
    def started_s(self) -> float:
        return self.timeline.started_s

    def fail(self, error: KvrelayError) -> None:
        """Sets the outcome. Only the error's code is kept, since its message may quote the request."""
        self.outcome = error.code

    def is_called(self, name: str) -> bool:
        """Whether `name` is its id, its client's id for it, or its answer's, such as chatcmpl-ID or msg_ID."""
        return bool(name) and (name == self.client_request_id or re.split("[-_]", name)[-1] == self.request_id)

    def cancel(self, why: str) -> None:
        """Ends the request, wherever it waits, with a CancelledError that has this message."""
        if self.task and not self.cancellation:
            self.cancellation = why
            self.task.cancel()

    @property
    def generated_tokens(self) -> int:
        return sum(tracer.n_generated for tracer in self.tracers.values())

    def used_tokens(self) -> UsedTokens:
        traces = [self.tracers[index].trace for index in self.prompt_jobs if index in self.tracers]
        prompt, cached = sum(trace.prompt_tokens for trace in traces), sum(trace.cached_tokens for trace in traces)
        return UsedTokens(prompt, cached, self.generated_tokens)

    @property
    def ending(self) -> str:
        """The outcome, with all errors as one."""
        return self.outcome if self.outcome in ENDINGS else _FAILED

    @property
    def labels(self) -> dict[str, str]:
        """What the log says of the request on each of its lines."""
        return {"model": self.model, "key": self.key.name, "client_request_id": self.client_request_id}

    @property
    def phase(self) -> str:
        return self._longest_timeline().phase

    @property
    def workers(self) -> list[str]:
        return list({worker: None for tracer in self.tracers.values() for worker in tracer.workers})

    def total(self, name: str) -> int:
        """One of the traces' counts, over all choices."""
        return sum(getattr(tracer.trace, name) for tracer in self.tracers.values())

    def _longest_timeline(self) -> Timeline:
        """That of the job which ends last. Its last phase is taken to go on until the client has everything."""
        last = max(self.tracers.values(), key=lambda tracer: tracer.finished_s or math.inf, default=None)
        return last.timeline if last else self.timeline

    def lanes(self, now_s: float, most: int) -> dict[int, list[Span]]:
        """The phases of the first jobs, by their index. A request that has no jobs yet has one lane."""
        end_s, longest = self.ended_s or now_s, self._longest_timeline()
        return {
            index: tracer.timeline.spans(end_s if tracer.timeline is longest else tracer.finished_s or end_s)
            for index, tracer in itertools.islice(self.tracers.items(), most)
        } or {0: longest.spans(end_s)}

    def summary(self, now_s: float) -> dict[str, str | float]:
        """The request's log line. Counts are over all choices, and the route and first token are the first one's.

        The phases are those of the choice that ends last, so they add up to `total_ms`.
        """
        summary: dict[str, str | float] = {"outcome": self.outcome, "api": self.api, **self.labels}
        if first := next(iter(self.tracers.values()), None):
            trace, tracers = first.trace, self.tracers.values()
            reasons = {fallback.reason: None for tracer in tracers for fallback in tracer.trace.fallbacks}
            summary |= {
                name: getattr(trace, name) for name in ("route", "route_reason", "prefill_worker", "decode_worker")
            }
            summary |= {"choices": len(tracers), "fallbacks": ",".join(reasons)}
            summary |= {name: self.total(name) for name in ("attempts", "prompt_tokens", "cached_tokens")}
            summary["generated_tokens"] = self.generated_tokens
            summary |= {name: self.total(name) for name in ("state_bytes", "moves", "drafted", "accepted")}
            summary["first_token_ms"] = round(trace.first_token_ms, 1)
        end_s = self.ended_s or now_s
        times_ms = self._longest_timeline().spent_ms(end_s) | {"total_ms": (end_s - self.started_s) * 1000}
        return summary | {name: round(time_ms, 1) for name, time_ms in times_ms.items()}
