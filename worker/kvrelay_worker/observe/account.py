"""What one call did with its slot. It goes to the metrics as it happens, and to one log line at the end."""

import logging
import time

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault
from kvrelay_common.logs import fields
from kvrelay_worker.observe.metrics import Metrics
from kvrelay_worker.scheduler.jobs import Event, Job, Recomputed, Sampled

log = logging.getLogger(__name__)


class Account:
    """Counts one call's events."""

    def __init__(self, metrics: Metrics, job: Job) -> None:
        self._metrics, self._job = metrics, job
        self._started_s = time.monotonic()
        self._tokens_sent_s: float | None = None
        self._n_generated = self._sent_bytes = self._received_bytes = 0
        self._fault = ""

    def note(self, event: Event) -> None:
        metrics = self._metrics
        if isinstance(event, Sampled):
            self._n_generated += 1
            metrics.flow.tokens += 1
            if event.drafted or event.accepted:
                metrics.drafted.inc(event.drafted)
                metrics.accepted.inc(event.accepted)
        elif isinstance(event, wpb.Receipt):
            self._received_bytes += event.state.state_bytes
        elif isinstance(event, Recomputed):
            metrics.fallbacks.labels(event.fault.reason).inc()
        elif isinstance(event, Fault) and not self._fault:
            self._fault = event.reason  # without its detail, which may quote the request
            metrics.faults.labels(event.reason).inc()

    def sending_tokens(self, now_s: float) -> None:
        if self._tokens_sent_s is None:
            self._metrics.first_token.observe(now_s - self._started_s)
        else:
            self._metrics.flow.gap(now_s - self._tokens_sent_s)
        self._tokens_sent_s = now_s

    def sent(self, sent: wpb.Sent) -> None:
        self._sent_bytes += sent.state_bytes
        self._metrics.sent(sent)

    def close(self, what: str) -> None:
        job = self._job
        told = fields(
            fault=self._fault,
            slot=job.slot,
            prompt_tokens=job.n_prompt,
            cached_tokens=job.progress.cached_tokens,
            evaluated_tokens=job.progress.evaluated_tokens,
            generated_tokens=self._n_generated or None,
            sent_bytes=self._sent_bytes or None,
            received_bytes=self._received_bytes or None,
            total_ms=round((time.monotonic() - self._started_s) * 1000, 1),
        )
        log.info("request %s: %s ended", job.work.request_id, what, extra=told)
