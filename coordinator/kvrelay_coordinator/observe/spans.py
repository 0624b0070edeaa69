"""A request as OpenTelemetry spans. They are made when it has ended, from its record, so no token pays for them."""

import asyncio
import itertools
import logging
import threading
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.errors import CancelledError
from kvrelay_coordinator.observe.record import OK, Record

_MAX_CHOICES = 16
_FLUSH_S = 2.0
# What OpenTelemetry's conventions have a name for.
_CONVENTIONAL = {
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "generated_tokens": "gen_ai.usage.output_tokens",
}


def _without_values(record: logging.LogRecord) -> bool:
    record.msg, record.args = "an entry of OTEL_EXPORTER_OTLP_HEADERS is not name=value, and is left out", ()
    return True


# These would quote a malformed header: a collector's secret, or a client's text.
logging.getLogger("opentelemetry.util.re").addFilter(_without_values)
logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)


def _exporter(over_http: bool) -> SpanExporter:
    if over_http:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    return grpc.OTLPSpanExporter()


class Spans:
    """Exports ended requests by OTLP, from a thread of its own."""

    def __init__(self, *, over_http: bool) -> None:
        ours = Resource.create({SERVICE_NAME: "kvrelay", SERVICE_VERSION: version("kvrelay")})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(over_http)))
        self._tracer = self._provider.get_tracer("kvrelay")

    async def close(self) -> None:
        """Sends what is left. A collector that is down must not hold up the exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_S)

    def send(self, record: Record, summary: Mapping[str, str | float]) -> str:
        """Queues the request's spans for export. Returns the trace's id, or nothing if it is not sampled."""
        assert record.ended_s is not None

        def unix_ns(at_s: float) -> int:
            return int((record.started_unix_s + (at_s - record.started_s)) * 1e9)

        caller = TraceContextTextMapPropagator().extract(record.trace_headers, Context())
        root = self._tracer.start_span("generate", caller, trace.SpanKind.SERVER, start_time=unix_ns(record.started_s))
        if not root.is_recording():
            return ""
        told = {"request_id": record.request_id, **summary}
        root.set_attributes({_CONVENTIONAL.get(k, f"kvrelay.{k}"): v for k, v in told.items() if v != ""})
        if record.outcome not in (OK, CancelledError.code):
            root.set_attribute("error.type", record.outcome)
            root.set_status(trace.StatusCode.ERROR, record.outcome)
        parent = trace.set_span_in_context(root)
        for index, spans in record.lanes(record.ended_s, _MAX_CHOICES).items():
            for phase, worker, start_s, end_s in spans:
                span = self._tracer.start_span(phase, parent, start_time=unix_ns(start_s))
                span.set_attributes({"kvrelay.choice": index, **({"kvrelay.worker": worker} if worker else {})})
                span.end(unix_ns(end_s))
        for index, tracer in itertools.islice(record.tracers.items(), _MAX_CHOICES):
            for fallback, at_s in zip(tracer.trace.fallbacks, tracer.fallbacks_s, strict=True):
                about = {"kvrelay.reason": fallback.reason, "kvrelay.worker": fallback.worker}
                root.add_event("fallback", {"kvrelay.choice": index, **about}, unix_ns(at_s))
        root.end(unix_ns(record.ended_s))
        return trace.format_trace_id(root.get_span_context().trace_id)
