"""A worker's --metrics port: who may read it, and what its probes say."""

import json
import re
import socket
import ssl

import httpx
import pytest

import kvrelay
from commandline import invoke, make_certs
from coordinator.observe.watched import KEY, METRICS_KEY, TOKEN, Scrape, bearer
from kvrelay_chaos.rig import wait_until
from kvrelay_common.network import split_address
from kvrelay_common.security import Security


def test_probes_are_open_and_follow_a_drain(watched):
    def probes():
        responses = [httpx.get(watched.url(watched.pair.prefill, p), trust_env=False) for p in ("/health", "/ready")]
        return [(response.status_code, response.json()["status"]) for response in responses]

    assert probes() == [(200, "ok"), (200, "ok")]
    watched.pair.client.drain("prefill-0")
    try:
        assert probes() == [(200, "ok"), (503, "draining")]
        response = watched.http.get(watched.url(watched.pair.prefill, "/metrics"), headers=bearer(TOKEN))
        assert "\nkvrelay_worker_ready 0.0\n" in response.text
    finally:
        watched.pair.client.undrain("prefill-0")
        watched.pair.coordinator.wait_ready()


def test_metrics_need_the_metrics_key_or_the_token(watched):
    url = watched.url(watched.pair.decode, "/metrics")
    for headers, status in [({}, 401), (bearer(KEY), 401), (bearer(METRICS_KEY), 200), (bearer(TOKEN), 200)]:
        assert httpx.get(url, headers=headers, trust_env=False).status_code == status


def test_a_malformed_request_does_not_put_its_secret_in_the_log(watched):
    with socket.create_connection(split_address(watched.pair.decode.options["metrics"])) as connection:
        connection.sendall(f"GET /metrics HTTP/1.1\r\nauthorization: Bearer {TOKEN}\0\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert TOKEN not in watched.pair.decode.log()


def test_with_mutual_tls_probes_need_no_certificate_and_metrics_do(rig, tiny, tmp_path):
    certs, other = make_certs(tmp_path / "certs", "node"), make_certs(tmp_path / "other", "node")
    worker = rig.worker(tiny(), "both", tls_dir=str(certs / "node"), metrics="127.0.0.1:0")
    assert worker.address

    def get(path, identity=None, scheme="https"):
        context = ssl.create_default_context(cafile=certs / "ca.crt")
        if identity:
            context.load_cert_chain(identity / "node/tls.crt", identity / "node/tls.key")
        return httpx.get(f"{scheme}://{worker.options['metrics']}{path}", verify=context, trust_env=False)

    wait_until(lambda: get("/ready").status_code == 200, "the model")
    assert [get("/health").status_code, get("/metrics").status_code] == [200, 401]
    assert Scrape(get("/metrics", certs))("worker_info", worker="both-0", role="both") == 1
    for refused in ({"identity": other}, {"scheme": "http"}):
        with pytest.raises(httpx.TransportError):
            get("/metrics", **refused)
    assert worker.drain() == 0


def test_a_metrics_key_alone_closes_metrics_and_opens_nothing_else(tmp_path):
    (tmp_path / "key").write_text("scrape")
    offered = [("authorization", "Bearer scrape")]
    alone = Security(metrics_key_file=tmp_path / "key")
    alone.check_metrics("0.0.0.0:1")
    for admit in (alone.admit_front_scraper, lambda headers: alone.admit_worker_scraper(headers, certified=False)):
        admit(offered)
        with pytest.raises(kvrelay.AuthenticationError):
            admit([])
    closed = Security(metrics_key_file=tmp_path / "key", api_key="key", cluster_token="token")
    for admit in (closed.admit_client, closed.admit_operator, closed.admit_node):
        with pytest.raises(kvrelay.AuthenticationError):
            admit(offered)
    with pytest.raises(kvrelay.ConfigurationError, match="also a metrics key"):
        Security(metrics_key_file=tmp_path / "key", cluster_token="scrape")


def test_what_keeps_a_server_from_starting(monkeypatch):
    monkeypatch.setattr("kvrelay_cli.commands.up.start_logging", lambda *_: None)
    up = ["up", "--model", "never-opened.gguf", "--grpc", "127.0.0.1:0", "--http", "off"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags, words in [
            (["--metrics", "0.0.0.0:0"], "anyone who reaches 0.0.0.0:0"),
            (["--metrics", "127.0.0.1:65535"], "no room for the ports of 2 workers"),
            (["--metrics", f"127.0.0.1:{port}"], f"cannot listen on 127.0.0.1:{port}"),
            (["--metrics", "127.0.0.1:0", "--api-key", KEY], "needs --metrics-key-file"),
        ]:
            status, output = invoke(*up, *flags)
            assert (status, words in output) == (1, True), output


def test_up_gives_each_worker_a_port_and_every_process_the_log_format(tiny):
    with kvrelay.LocalCluster(tiny(), metrics="127.0.0.1:0", log_format="json") as cluster:
        entries = [json.loads(line) for line in cluster.logs().splitlines()]
        assert {entry["node"] for entry in entries} == {"coordinator", "prefill-0", "decode-0"}
        ports = {e["node"]: found[1] for e in entries if (found := re.search(r"/ready on (\S+)", e["message"]))}
        assert len(ports) == 2
        for name, address in ports.items():
            assert Scrape(httpx.get(f"http://{address}/metrics", trust_env=False))("worker_info", worker=name) == 1
