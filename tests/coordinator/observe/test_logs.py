"""One id follows a request through the logs of its hosts, and nothing of the client's text does."""

import json
import logging
import sys

import grpc
import pytest

import kvrelay
from coordinator.observe.watched import KEY, METRICS_KEY, OTHER_KEY, TOKEN, bearer
from kvrelay._credentials import Credentials
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay_chaos.rig import wait_until
from kvrelay_common import logs
from support import fresh_prompt

CHAT = {"messages": [{"role": "user", "content": "a private prompt"}], "max_tokens": 2}


def test_one_id_on_every_host(watched):
    response = watched.http.post(
        "/v1/completions", json={"prompt": fresh_prompt(300), "max_tokens": 5, "ignore_eos": True}
    )
    request_id, trace = response.headers["x-request-id"], response.json()["kvrelay"]
    assert response.json()["id"] == f"cmpl-{request_id}"
    (front,), (prefill,), (decode,) = (watched.logged(node, request_id) for node in watched.nodes)
    assert [entry["node"] for entry in (front, prefill, decode)] == ["coordinator", "prefill-0", "decode-0"]
    told = {"outcome": "ok", "api": "completions", "route": "remote", "prompt_tokens": 300, "generated_tokens": 5}
    assert told.items() <= front.items()
    assert (prefill["evaluated_tokens"], decode["evaluated_tokens"], decode["generated_tokens"]) == (300, 0, 5)
    assert front["state_bytes"] == prefill["sent_bytes"] == decode["received_bytes"] == trace["state_bytes"]


def test_a_fallback_has_the_id_on_every_host(watched):
    watched.pair.prefill.faults.arm("flipped_bit")
    request_id = watched.pair.checked(fresh_prompt(600)).started.request_id
    watched.pair.settle()
    front, prefill, decode = (watched.logged(node, request_id) for node in watched.nodes)
    assert (front[0]["level"], front[0]["fallback"], prefill[0]["fault"]) == ("warning", "bad_checksum", "bad_checksum")
    assert "poisoned: bad_checksum" in decode[0]["message"]


@pytest.mark.parametrize(
    ("path", "body", "outcome"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True}, "ok"),
        ("/v1/messages", CHAT, "ok"),
        ("/v1/responses", {"input": "a private prompt", "max_output_tokens": 2}, "ok"),
        ("/v1/chat/completions", CHAT | {"temperature": "private"}, "invalid_request"),
        ("/v1/chat/completions", CHAT | {"grammar": "a private grammar"}, "invalid_request"),
    ],
)
def test_every_answer_and_refusal_names_its_id_and_no_text_is_kept(watched, path, body, outcome):
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "private!", **bearer(OTHER_KEY)}
    response = watched.http.post(path, json=body | {"model": "private"}, headers=headers)
    assert response.headers["request-id"] == response.headers["x-request-id"]
    assert watched.logged(watched.pair.coordinator, response.headers["x-request-id"])[-1]["outcome"] == outcome
    shown = [*(scrape.text for scrape in watched.scrape()), watched.http.get("/live/state").text]
    everything = "".join([*shown, *(node.log() for node in watched.nodes), *map(str, watched.receiver.exports)])
    for secret in ("private", KEY, OTHER_KEY, METRICS_KEY, TOKEN):
        assert secret not in everything


def test_a_resumed_stream_keeps_its_id(watched):
    request = pb.GenerateRequest(prompts=[pb.Prompt(text="a")], max_tokens=2)
    channel = Credentials(api_key=KEY).open(grpc, watched.pair.coordinator.address, ())
    started, *_ = InferenceServiceStub(channel).Generate(request)
    request.resume.started.CopyFrom(started.started)
    assert list(InferenceServiceStub(channel).Generate(request))
    channel.close()
    wait_until(lambda: len(watched.logged(watched.pair.coordinator, started.started.request_id)) == 2, "both lines")


@pytest.mark.parametrize("kind", logs.FORMATS)
def test_a_peers_text_cannot_start_a_line(kind):
    hostile = 'one\nERROR two\u2028"\udc80'
    record = logging.makeLogRecord({"msg": "request %s: %s", "args": ("id", hostile), **logs.fields(worker=hostile)})
    line = logs.FORMATS[kind]("node").format(record)
    assert line.isprintable() and line.count("ERROR two") == 2


def test_a_traceback_is_a_field():
    try:
        raise ValueError("the cause")
    except ValueError:
        record = logging.makeLogRecord({"msg": "failed", "exc_info": sys.exc_info()})
    (line,) = logs.FORMATS["json"]("node").format(record).splitlines()
    assert json.loads(line)["exception"].endswith("ValueError: the cause")


def endings(coordinator):
    entries = map(json.loads, coordinator.log().splitlines())
    return [(entry["api"], entry["outcome"]) for entry in entries if "outcome" in entry]


def test_a_deadline_is_not_a_cancellation(watched):
    request = pb.GenerateRequest(prompts=[pb.Prompt(text="a")], sampling={"ignore_eos": True})
    generate = InferenceServiceStub(Credentials(api_key=KEY).open(grpc, watched.pair.coordinator.address, ())).Generate
    with watched.held_streams():
        cancelled, late = generate(request, timeout=60), generate(request, timeout=1)
        ids = [next(call).started.request_id for call in (cancelled, late)]
        cancelled.cancel()
        with pytest.raises(grpc.RpcError):
            list(late)
    outcomes = [watched.logged(watched.pair.coordinator, request_id)[-1]["outcome"] for request_id in ids]
    assert outcomes == ["cancelled", "deadline_exceeded"]


def test_saving_and_loading_have_their_lines(watched, tmp_path):
    watched.pair.coordinator.wait_idle()
    n_before = len(endings(watched.pair.coordinator))
    watched.pair.client.save_state(tmp_path / "state", fresh_prompt(20))
    with kvrelay.Client(watched.pair.coordinator.address, cluster_token=TOKEN) as operator:
        operator.load_state(tmp_path / "state")
    assert endings(watched.pair.coordinator)[n_before:] == [("grpc", "ok")] * 2


def test_a_shutdown_is_not_a_cancellation(watched, rig):
    options = {"http": "127.0.0.1:0", "log_format": "json", "shutdown_grace": 0.2, "cluster_token": TOKEN}
    coordinator = rig.coordinator([watched.pair.decode], **options)
    coordinator.wait_ready()
    body, url = {"prompt": "a", "ignore_eos": True, "stream": True}, watched.url(coordinator, "/v1/completions")
    with (
        watched.held_streams(),
        watched.http.stream("POST", url, json=body, headers=bearer(TOKEN)),
        coordinator.client.stream("a", ignore_eos=True) as stream,
    ):
        next(stream)
        assert coordinator.drain() == 0
    assert sorted(endings(coordinator)) == [("completions", "unavailable"), ("grpc", "unavailable")]
