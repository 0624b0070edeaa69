"""Keeps a record of each request while it runs, and reports it everywhere when it ends."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import grpc

from kvrelay.errors import CancelledError, KvrelayError, UnavailableError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.logs import fields
from kvrelay_coordinator.observe.metrics import Metrics
from kvrelay_coordinator.observe.record import OK, Record
from kvrelay_coordinator.observe.rows import Json, describe_request

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans

log = logging.getLogger(__name__)

# How many the live page gets of the requests that run, and again of those that have ended.
MAX_REQUESTS = 100
# An event loop's timers may fire this much early.
_TIMER_SLACK_S = 0.005
# How the fronts learn that their client has gone.
_CLIENT_LEFT = (asyncio.CancelledError, asyncio.InvalidStateError, grpc.aio.InternalError)


class Observer:
    """Knows the requests that run, and sends each that ends to the metrics, the spans, the page and the log."""

    def __init__(self, status: Callable[[], pb.GetStatusResponse], spans: "Spans | None") -> None:
        self.metrics, self._spans = Metrics(status), spans
        self.started_s = time.monotonic()
        # When a coordinator that is shutting down cuts off the requests that still run.
        self.cutoff_s = math.inf
        # Oldest first.
        self.running: dict[Record, None] = {}
        self.recent: deque[Json] = deque(maxlen=MAX_REQUESTS)

    @contextmanager
    def watch(self, api: str, headers: Iterable[tuple[str, Any]]) -> Iterator[Record]:
        """A record for the request that runs in the block. How the block ends is its outcome."""
        wanted = ("traceparent", "tracestate") if self._spans else ()
        record = Record(api, {name: value for name, value in headers if name in wanted})
        self.running[record] = None
        try:
            yield record
        except KvrelayError as error:
            record.fail(error)
            raise
        except _CLIENT_LEFT:
            raise
        except Exception:
            record.outcome = record.outcome or KvrelayError.code
            raise
        finally:
            del self.running[record]
            self._end(record)

    def _end(self, record: Record) -> None:
        record.ended_s = now_s = time.monotonic()
        answered = record.tracers and all(tracer.is_finished for tracer in record.tracers.values())
        unanswered = UnavailableError if now_s >= self.cutoff_s - _TIMER_SLACK_S else CancelledError
        record.outcome = record.outcome or (OK if answered else unanswered.code)
        self.metrics.ended(record, now_s - record.started_s)
        summary = record.summary(now_s)
        if self._spans:
            summary["trace_id"] = self._spans.send(record, summary)
        self.recent.append(describe_request(record, summary, now_s))
        log.info("request %s ended", record.request_id, extra=fields(**summary))
