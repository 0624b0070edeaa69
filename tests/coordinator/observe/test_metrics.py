"""The metrics agree with what requests did, and the dashboard asks only for what is there."""

import json
import re

import httpx
import promql_parser
import pytest
from prometheus_client.core import HistogramMetricFamily

import kvrelay
from coordinator.observe.watched import KEY, METRICS_KEY, MODEL, TOKEN, bearer
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos.rig import wait_until
from kvrelay_common.metrics import Flow
from kvrelay_common.security import Security
from kvrelay_coordinator.observe.metrics import Metrics
from support import fresh_prompt, read_tokens
from tools import ROOT

DASHBOARD = json.loads((ROOT / "deploy/grafana/kvrelay.json").read_text())
LONG = {"max_tokens": 3000, "ignore_eos": True}


def test_a_handoff_and_its_repeat_are_counted_on_every_host(watched):
    prompt = fresh_prompt(600)
    with watched.counting() as grown:
        traces = [watched.pair.checked(prompt).trace for _ in range(2)]
    front, prefill, decode = grown
    state_bytes, wire_bytes = (sum(getattr(trace, name) for trace in traces) for name in ("state_bytes", "wire_bytes"))

    assert front("requests_total") == front("requests_total", model=MODEL, outcome="ok") == 2
    assert front("handoffs_total") == decode("worker_restores_total", source="handoff") == 2
    assert front("first_token_seconds_count", route="remote") == decode("worker_first_token_seconds_count") == 2
    assert front("first_token_seconds_sum") == pytest.approx(sum(trace.first_token_ms for trace in traces) / 1000)
    assert front("phase_seconds_sum", phase="prefill") == pytest.approx(sum(t.prefill_ms for t in traces) / 1000)
    assert front("generated_tokens_total") == decode("worker_generated_tokens_total") == 34
    assert (front("prompt_tokens_total"), front("cached_tokens_total")) == (1200, 600)
    assert prefill("worker_cached_tokens_total") == prefill("worker_evaluated_tokens_total") == 600
    assert [prefill("worker_cache_lookups_total", result=result) for result in ("hit", "miss")] == [1, 1]
    assert prefill("worker_restores_total") == prefill("worker_restores_total", source="cache") == 1
    assert front("state_bytes_total") == prefill("worker_sent_state_bytes_total") == state_bytes > 0
    assert decode("worker_received_state_bytes_total") == state_bytes
    assert front("wire_bytes_total") == prefill("worker_sent_wire_bytes_total") == wire_bytes
    assert front("fallbacks_total") == decode("worker_resets_total") == decode("worker_evaluated_tokens_total") == 0


def test_a_pull_is_counted_at_both_ends(watched):
    prompt = fresh_prompt(900)
    with watched.counting() as alone:
        watched.pair.client.generate(prompt, max_tokens=1, decode_worker="decode-0")
    assert alone[0]("first_token_seconds_count", route="local") == 1
    with watched.counting() as grown:
        trace = watched.pair.checked(prompt + fresh_prompt(300)).trace
    front, puller, holder = grown
    assert (puller("worker_restores_total", source="peer"), trace.prefill_evaluated) == (1, 300)
    assert holder("worker_sent_state_bytes_total") == puller("worker_received_state_bytes_total") > 0
    assert front("state_bytes_total") == sum(node("worker_sent_state_bytes_total") for node in (holder, puller))


def test_gaps_and_drafts(watched):
    with watched.counting() as grown:
        trace = watched.pair.client.generate(fresh_prompt(8) * 8, max_tokens=400, temperature=0, ignore_eos=True).trace
    front, _, decode = grown
    assert 0 < front("token_gap_seconds_count") <= decode("worker_token_gap_seconds_count") < 400
    assert 0 < front("token_gap_seconds_sum") <= trace.decode_ms / 1000
    assert front("drafted_tokens_total") == decode("worker_drafted_tokens_total") == trace.drafted > 0
    assert front("accepted_tokens_total") == decode("worker_accepted_tokens_total") == trace.accepted


def test_a_gap_on_a_bound_is_inside_it():
    flow, family = Flow(), HistogramMetricFamily("gap", "", labels=[])
    for gap_s in (0.25, 0.26, 1000):
        flow.gap(gap_s)
    flow.add_to(family)
    values = {sample.labels.get("le", sample.name): sample.value for sample in family.samples}
    assert [values[key] for key in ("0.15", "0.25", "0.5", "60.0", "+Inf", "gap_count")] == [0, 1, 2, 2, 3, 3]


def test_resets_and_fallbacks_have_their_reason(watched):
    with watched.counting() as grown:
        watched.pair.prefill.faults.arm("flipped_bit")
        answer = watched.pair.checked(fresh_prompt(600))
    front, prefill, decode = grown
    assert answer.trace.fallback_reason == "bad_checksum"
    for node, name in [(front, "fallbacks_total"), (decode, "worker_resets_total"), (prefill, "worker_faults_total")]:
        assert node(name) == node(name, reason="bad_checksum") == 1


def test_queues_and_slots_while_requests_run_and_their_cancelling(watched):
    with watched.counting() as grown, watched.held_streams(), watched.pair.client.stream("a", n=3, **LONG) as stream:
        read_tokens(stream, 1)

        def full():
            front, _, decode = watched.scrape(idle=False)
            slots = front("fleet_slots_busy", worker="decode-0"), decode("worker_slots", state="decoding")
            return slots == (2, 2) and front("queued_choices") + front("running_choices") == 3

        wait_until(full, "two streams")
    assert grown[0]("requests_total") == grown[0]("requests_total", outcome="cancelled") == 1
    assert watched.scrape()[2]("worker_slots", state="free") == 2


def test_no_client_makes_a_new_series(watched):
    def series():
        samples = [sample for scrape in watched.scrape() for sample in scrape.samples]
        return {(s.name, *s.labels.values()) for s in samples if not s.name.startswith("kvrelay_link_")}

    before = series()
    with watched.counting() as grown:
        assert watched.http.post("/v1/completions", json={"prompt": "a", "model": "mine", "max_tokens": 1}).is_success
        assert watched.http.post("/v1/messages", content="{mine").status_code == 400
        assert watched.http.get("/mine").status_code == 404
        refused = watched.http.post("/v1/responses", json={"input": "a" * 5000, "stream": True})
        assert "context_length_exceeded" in refused.text
        with pytest.raises(kvrelay.InvalidRequestError):
            watched.pair.client.generate("a", model="mine", temperature=-1)
    assert series() == before
    counts = [grown[0]("requests_total", outcome=code) for code in ("ok", "invalid_request", "context_length_exceeded")]
    assert counts == [1, 2, 1]


def test_who_may_scrape_the_coordinator(watched):
    def status(path, headers):
        return httpx.get(watched.url(watched.pair.coordinator, path), headers=headers, trust_env=False).status_code

    callers = [{}, bearer("wrong"), bearer(METRICS_KEY), bearer(KEY), bearer(TOKEN)]
    assert [status("/metrics", headers) for headers in callers] == [401, 401, 200, 200, 200]
    assert [status("/live/state", headers) for headers in callers] == [401, 401, 401, 200, 200]


@pytest.fixture
def exported(watched):
    """Each metric's labels, with those that Prometheus adds."""
    # A tiny model's pages are too small to time a link by.
    status = pb.GetStatusResponse(links=[{"sender": "a", "receiver": "b", "state": "reachable", "bytes_per_s": 1e6}])
    links = [
        s
        for family in Metrics(lambda: status, Security()).registry.collect()
        for s in family.samples
        if "link" in s.name
    ]
    assert [sample.value for sample in links] == [1, 1e6]
    samples = [*links, *(sample for scrape in watched.scrape() for sample in scrape.samples)]
    return {sample.name: {*sample.labels, "job", "instance"} for sample in samples}


def test_the_dashboard_asks_for_what_is_exported(exported):
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 30
    for target in targets:
        query = promql_parser.parse(target["expr"].replace("$__rate_interval", "1m")).prettify()
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert selectors and {name for name, _ in selectors} >= set(re.findall(r"kvrelay_\w+", query))
        for name, matchers in selectors:
            assert set(re.findall(r"(\w+)=", matchers)) <= exported[name], query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"(?:by|on|group_left) \((.*?)\)", query)))
        assert set(grouped) <= set().union(*(exported[name] for name, _ in selectors)), query
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= set(grouped), query
    assert set(re.findall(r"kvrelay_\w+", json.dumps(DASHBOARD["templating"]))) <= exported.keys()


def test_the_docs_list_every_metric(exported):
    names = {re.sub(r"_(bucket|sum|count)$", "", name) for name in exported if name.startswith("kvrelay_")}
    tables = re.findall(r"^\| (`kvrelay_.*?) \|", (ROOT / "docs/observing.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"kvrelay_\w+", " ".join(tables))) == names
