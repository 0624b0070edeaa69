"""Keeps a record of each request while it runs, and reports it everywhere when it ends."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import grpc

from kvrelay.errors import CancelledError, DeadlineExceededError, KvrelayError, UnavailableError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.keys import ANYONE, Caller
from kvrelay_common.logs import fields
from kvrelay_common.security import Security
from kvrelay_coordinator.observe.metrics import Metrics
from kvrelay_coordinator.observe.record import OK, Record, client_request_id
from kvrelay_coordinator.observe.rows import Json, describe_request

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans

log = logging.getLogger(__name__)

# How many the live page gets of the requests that run, and again of those that have ended.
MAX_REQUESTS = 100
# An event loop's timers may fire this much early.
_TIMER_SLACK_S = 0.005
# A client gives up before its deadline has passed here: by the request's time on the way and before a busy coordinator
# reads it, and by what gRPC rounds up.
_DEADLINE_SLACK_S, _DEADLINE_ROUNDING = 0.25, 0.01
# How the fronts learn that their client has gone.
_CLIENT_LEFT = (asyncio.CancelledError, asyncio.InvalidStateError, grpc.aio.InternalError)


class Observer:
    """Knows the requests that run, and sends each that ends to the metrics, the spans, the page and the log."""

    def __init__(self, status: Callable[[], pb.GetStatusResponse], security: Security, spans: "Spans | None") -> None:
        self.metrics, self._spans = Metrics(status, security), spans
        self.started_s = time.monotonic()
        # When a coordinator that is shutting down cuts off the requests that still run.
        self.cutoff_s = math.inf
        # Oldest first.
        self.running: dict[Record, None] = {}
        self.recent: deque[Json] = deque(maxlen=MAX_REQUESTS)
        # The same for each caller that sees only its own, so that a busy key does not push out the others'.
        self._recent_of: defaultdict[str, deque[Json]] = defaultdict(lambda: deque(maxlen=MAX_REQUESTS))

    def running_for(self, caller: Caller) -> list[Record]:
        return [record for record in self.running if caller.sees_all or record.caller == caller.id]

    def recent_for(self, caller: Caller) -> Sequence[Json]:
        return self.recent if caller.sees_all else self._recent_of.get(caller.id, ())

    @contextmanager
    def watch(
        self, api: str, headers: Sequence[tuple[str, Any]], deadline_s: float | None = None, caller: Caller = ANYONE
    ) -> Iterator[Record]:
        """A record for the request that runs in the block. How the block ends is its outcome.

        `deadline_s` is the time that the client has left it, if it set a limit.
        """
        wanted = ("traceparent", "tracestate") if self._spans else ()
        record = Record(api, {name: value for name, value in headers if name in wanted})
        record.caller, record.key, record.client_request_id = caller.id, caller.key, client_request_id(headers)
        record.task = task = asyncio.current_task()
        self.running[record] = None
        try:
            yield record
        except KvrelayError as error:
            record.fail(error)
            raise
        except _CLIENT_LEFT:
            if record.cancellation and task and not task.uncancel():
                record.outcome = CancelledError.code
                raise CancelledError(record.cancellation) from None
            raise
        except Exception:
            record.outcome = record.outcome or KvrelayError.code
            raise
        finally:
            del self.running[record]
            record.task = None
            self._end(record, deadline_s, caller)

    def _outcome(self, record: Record, deadline_s: float | None, now_s: float) -> str:
        """Of a request that has raised no error. A deadline and a shutdown reach a front as cancellations do."""
        if record.tracers and all(tracer.is_finished for tracer in record.tracers.values()):
            return OK
        if deadline_s is not None:
            slack_s = max(_DEADLINE_SLACK_S, _DEADLINE_ROUNDING * deadline_s)
            if now_s - record.started_s >= deadline_s - slack_s:
                return DeadlineExceededError.code
        return UnavailableError.code if now_s >= self.cutoff_s - _TIMER_SLACK_S else CancelledError.code

    def _end(self, record: Record, deadline_s: float | None, caller: Caller) -> None:
        record.ended_s = now_s = time.monotonic()
        record.outcome = record.outcome or self._outcome(record, deadline_s, now_s)
        self.metrics.ended(record, now_s - record.started_s)
        summary = record.summary(now_s)
        if self._spans:
            summary["trace_id"] = self._spans.send(record, summary)
        self.recent.append(row := describe_request(record, summary, now_s))
        if not caller.sees_all:
            self._recent_of[caller.id].append(row)
        log.info("request %s ended", record.request_id, extra=fields(**summary))
