"""A cluster with keys, a token, JSON logs, metrics and spans, and the means to read each."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from kvrelay_chaos.rig import wait_until
from support import Pair

KEY, OTHER_KEY, METRICS_KEY, TOKEN = "key-3c1e77", "key-a90b42", "scrape-51d0", "token-77f2c8"
MODEL = "<b>tiny</b>"


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.text = response.text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(s.value for s in self.samples if s.name == f"kvrelay_{name}" and labels.items() <= s.labels.items())

    def since(self, earlier):
        return lambda name, **labels: self(name, **labels) - earlier(name, **labels)


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP receiver."""

    def __init__(self):
        self.exports, self.headers = [], {}

    def Export(self, request, context):
        self.headers = dict(context.invocation_metadata())
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [s for e in self.exports for r in e.resource_spans for scope in r.scope_spans for s in scope.spans]


@dataclass
class Watched:
    pair: Pair
    http: httpx.Client
    receiver: Receiver

    @classmethod
    @contextmanager
    def start(cls, rig, model):
        (key_file := rig.folder / "metrics.key").write_text(METRICS_KEY)
        receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=ours",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        server.start()
        every = {"cluster_token": TOKEN, "metrics_key_file": str(key_file), "log_format": "json"}
        front = {"http": "127.0.0.1:0", "api_key": [KEY, OTHER_KEY], "log_level": "debug", **every}
        workers = {"metrics": "127.0.0.1:0", "alias": MODEL, "speculate": "ngram", "draft_min": 2, **every}
        try:
            with mock.patch.dict(os.environ, variables):
                pair = Pair.start(rig, model, ctx=4096, slots=2, coordinator=front, **workers)
            url = f"http://{pair.coordinator.options['http']}"
            with httpx.Client(base_url=url, headers=bearer(KEY), trust_env=False, timeout=60) as http:
                yield cls(pair, http, receiver)
        finally:
            server.stop(None)

    @property
    def nodes(self):
        return self.pair.coordinator, self.pair.prefill, self.pair.decode

    def url(self, node, path):
        return f"http://{node.options.get('metrics') or node.options['http']}{path}"

    def scrape(self, idle=True):
        """The coordinator, the prefill worker and the decode worker."""
        if idle:
            self.pair.coordinator.wait_idle()
        return [Scrape(self.http.get(self.url(node, "/metrics"), headers=bearer(METRICS_KEY))) for node in self.nodes]

    @contextmanager
    def counting(self):
        """Afterwards the list holds, for each node, a function that gives how much a metric grew."""
        before, grown = self.scrape(), []
        yield grown
        grown += [after.since(earlier) for after, earlier in zip(self.scrape(), before, strict=True)]

    @contextmanager
    def held_streams(self):
        """Streams are slow enough to be looked at."""
        self.pair.decode.faults.hold("slow", 0.02)
        self.pair.decode.faults.hold("slow_tokens", 0.005)  # with drafts, one step may make 17 tokens
        yield
        self.pair.decode.faults.heal()

    def logged(self, node, request_id):
        """Waits until there is a line about it."""

        def lines():
            entries = map(json.loads, node.log().split("\n")[:-1])
            return [entry for entry in entries if entry.get("request_id") == request_id]

        return wait_until(lines, f"a line about {request_id} from {node.name}")
