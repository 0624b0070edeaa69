"""Spans, as an OTLP receiver gets them."""

import http.server
import itertools
import os
import secrets
import subprocess
import sys
import threading
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from coordinator.observe.watched import KEY, MODEL, TOKEN
from kvrelay._credentials import Credentials
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay_chaos.rig import wait_until
from kvrelay_coordinator.observe.otel import start_spans
from support import fresh_prompt

CALLER = "00f067aa0ba902b7"


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


def spans_of(watched, request_id):
    """The request's span, which is sent last, and its children in order."""
    spans = wait_until(
        lambda: [s for s in watched.receiver.spans if attributes(s).get("kvrelay.request_id") == request_id], "a span"
    )
    children = [span for span in watched.receiver.spans if span.parent_span_id == spans[0].span_id]
    return spans[0], sorted(children, key=lambda span: (span.start_time_unix_nano, span.end_time_unix_nano))


def over_http(watched, headers, **fields):
    body = {"prompt": fresh_prompt(600), "max_tokens": 3, "ignore_eos": True, **fields}
    return watched.http.post("/v1/completions", json=body, headers=headers).headers["x-request-id"]


def over_grpc(watched, headers):
    request = pb.GenerateRequest(prompts=[{"tokens": {"ids": fresh_prompt(600)}}], max_tokens=3)
    channel = Credentials(api_key=KEY).open(grpc, watched.pair.coordinator.address, ())
    first, *_ = InferenceServiceStub(channel).Generate(request, metadata=list(headers.items()))
    channel.close()
    return first.started.request_id


@pytest.mark.parametrize("ask", [over_http, over_grpc])
def test_a_callers_trace_goes_on_through_every_phase(watched, ask):
    trace_id = secrets.token_hex(16)
    request_id = ask(watched, {"traceparent": f"00-{trace_id}-{CALLER}-01", "tracestate": "vendor=x"})
    root, phases = spans_of(watched, request_id)
    assert (root.trace_id.hex(), root.parent_span_id.hex(), root.trace_state) == (trace_id, CALLER, "vendor=x")
    assert [(span.name, attributes(span).get("kvrelay.worker")) for span in phases] == [
        ("tokenize", None),
        ("queue", None),
        ("prefill", "prefill-0"),
        ("transfer", "decode-0"),
        ("decode", "decode-0"),
    ]
    assert all(one.end_time_unix_nano == other.start_time_unix_nano for one, other in itertools.pairwise(phases))
    assert root.start_time_unix_nano <= phases[0].start_time_unix_nano
    assert root.end_time_unix_nano >= phases[-1].end_time_unix_nano
    told = attributes(root)
    for span in phases[1:4]:
        length_ms = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6
        assert length_ms == pytest.approx(told[f"kvrelay.{span.name}_ms"], abs=0.06)
    assert (told["gen_ai.response.model"], told["gen_ai.usage.input_tokens"]) == (MODEL, 600)
    assert watched.logged(watched.pair.coordinator, request_id)[0]["trace_id"] == trace_id
    assert attributes(watched.receiver.exports[0].resource_spans[0].resource)["service.name"] == "kvrelay"
    assert watched.receiver.headers["x-tenant"] == "ours"


def test_an_unsampled_caller_gets_no_spans_and_a_broken_header_a_new_trace(watched):
    unsampled = secrets.token_hex(16)
    over_http(watched, {"traceparent": f"00-{unsampled}-{CALLER}-00"})
    root, _ = spans_of(watched, over_http(watched, {"traceparent": "00-broken"}))
    assert not root.parent_span_id
    assert unsampled not in {span.trace_id.hex() for span in watched.receiver.spans}


def test_a_retry_and_an_error(watched):
    watched.pair.prefill.faults.arm("flipped_bit")
    root, phases = spans_of(watched, over_http(watched, {}))
    assert [span.name for span in phases].count("queue") == 2
    assert ([attributes(event)["kvrelay.reason"] for event in root.events], root.status.code) == (["bad_checksum"], 0)
    root, _ = spans_of(watched, over_http(watched, {}, prompt=fresh_prompt(5000)))
    assert (root.status.code, attributes(root)["error.type"]) == (2, "context_length_exceeded")


@contextmanager
def http_receiver():
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def test_over_http_and_flushed_at_the_exit(watched, rig, monkeypatch):
    with http_receiver() as (url, received):
        for name, value in {
            "EXPORTER_OTLP_ENDPOINT": url,
            "EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "EXPORTER_OTLP_HEADERS": "hush",
            "SERVICE_NAME": "ours",
            "BSP_SCHEDULE_DELAY": "600000",
        }.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        coordinator = rig.coordinator([watched.pair.decode], cluster_token=TOKEN)
        request_id = coordinator.client.generate("a", max_tokens=1).started.request_id
        assert not received
        assert coordinator.drain() == 0
    ((path, export),) = received
    (spans,) = export.resource_spans
    assert (path, attributes(spans.resource)["service.name"]) == ("/v1/traces", "ours")
    assert attributes(spans.scope_spans[0].spans[-1])["kvrelay.request_id"] == request_id
    assert ("is not name=value" in coordinator.log(), "hush" in coordinator.log()) == (True, False)


def test_unless_it_is_configured_nothing_is_imported():
    script = """if True:
        import sys
        import kvrelay_cli.commands.up, kvrelay_coordinator.server as server
        assert server.start_spans() is None and not [name for name in sys.modules if "opentelemetry" in name]
    """
    plain = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", script], env=plain, check=True)


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "True", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "zipkin", "not zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "by http/json"),
        ("OTEL_SERVICE_NAME", "ours", "the extra is missing"),
    ],
)
def test_settings_that_send_nothing(monkeypatch, caplog, name, value, warning):
    monkeypatch.setitem(sys.modules, "kvrelay_coordinator.observe.spans", None)  # as without the extra
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://never-called.test")
    monkeypatch.setenv(name, value)
    assert start_spans() is None
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
