"""A secured cluster whose keys, workers, token and certificates change while streams run."""

import functools
import json
import os
import pty
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvrelay
from commandline import invoke, make_certs
from kvrelay_chaos.rig import CoordinatorNode, WorkerNode, wait_until
from kvrelay_common.network import split_address
from support import TOLERANCE, drift, fresh_prompt, read_tokens, reasons

LONG = {"max_tokens": 400, "ignore_eos": True, "temperature": 0}
CHECKED = {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": 4}
PORTS = {"grpc", "http", "listen", "metrics"}


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@dataclass
class Cluster:
    """Its servers share one folder of credentials."""

    folder: Path
    model: Path
    workers: list[WorkerNode]
    coordinator: CoordinatorNode = None

    @property
    def nodes(self):
        return [self.coordinator, *self.workers]

    def configure(self, workers=None, more=""):
        addresses = json.dumps([worker.address for worker in (self.workers if workers is None else workers)])
        replace(self.folder / "coordinator.toml", f"workers = {addresses}\n{more}")

    def client(self, key="first"):
        return kvrelay.Client(self.coordinator.address, tls_ca=self.folder / "ca.crt", api_key=key, resume_timeout=0)

    def hang_up(self, *nodes, until="reloaded after SIGHUP"):
        counts = [node.log().count(until) for node in nodes]
        for node in nodes:
            node.child.process.send_signal(signal.SIGHUP)
        wait_until(lambda: all(node.log().count(until) > n for node, n in zip(nodes, counts, strict=True)), until)

    def web(self, key="first"):
        trust = ssl.create_default_context(cafile=self.folder / "ca.crt")
        url = f"https://{self.coordinator.options['http']}"
        return httpx.Client(base_url=url, headers={"x-api-key": key}, verify=trust, trust_env=False, timeout=60)

    def get(self, path, key="first"):
        with self.web(key) as web:
            return web.get(path)

    def gauge(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return next(family.samples[0].value for family in families if family.name == name)

    def check_handoff(self):
        prompt = fresh_prompt(300)
        with self.client() as client:
            answer = client.generate(prompt, **CHECKED)
        assert (answer.trace.route, answer.trace.decode_evaluated, reasons(answer)) == ("remote", 0, [])
        assert drift(self.model, prompt, answer) < TOLERANCE

    @contextmanager
    def streaming(self, key="first"):
        """A gRPC and an HTTP stream, which outlive the block and then end whole. Gives a list for the first's trace."""
        prompt, traces = fresh_prompt(200), []
        self.workers[1].faults.hold("slow", 0.2)
        with (
            self.client(key) as client,
            self.web(key) as web,
            client.stream(prompt, logprobs=4, **LONG) as stream,
            web.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True, **LONG}) as response,
        ):
            read_tokens(stream, 1)
            next(lines := response.iter_lines())
            yield traces
            self.workers[1].faults.heal()
            answer, events = stream.result(), [line for line in lines if line]
        assert events[-1] == "data: [DONE]" and any('"length"' in event for event in events)
        assert len(answer.tokens) == LONG["max_tokens"] and drift(self.model, prompt, answer) < TOLERANCE
        traces.append(answer.trace)

    def status(self):
        with self.client() as client:
            return client.status()

    def wait_for_states(self, *states):
        wait_until(lambda: tuple(worker.state for worker in self.status().workers) == states, str(states))


@pytest.fixture(scope="module")
def module_cluster(module_rig, tiny, tmp_path_factory):
    folder = make_certs(tmp_path_factory.mktemp("certs"), "node") / "node"
    for name, text in {"token": "old-token", "spare": "", "keys": "first"}.items():
        (folder / name).write_text(text)
    (folder / "teams.toml").write_text('[search]\nkey = "the-search-teams-key"\n')
    node = {"tls_dir": folder, "cluster_token_file": folder / "token", "spare_token_file": folder / "spare"}
    workers = [
        module_rig.worker(tiny(), role, metrics="127.0.0.1:0", ctx=4096, **node) for role in ("prefill", "decode")
    ]
    cluster = Cluster(folder, tiny(), workers)
    cluster.configure()
    front = {"api_key_file": folder / "keys", "keys": folder / "teams.toml", "http": "127.0.0.1:0", "route": "remote"}
    cluster.coordinator = module_rig.coordinator([], config=folder / "coordinator.toml", **node, **front)
    cluster.wait_for_states("ready", "ready")
    return cluster


@pytest.fixture
def cluster(module_cluster):
    yield module_cluster
    for node in module_cluster.nodes:
        assert node.alive and "Traceback" not in node.log(), node.log()


def test_keys_come_and_go_while_their_streams_run(cluster):
    with cluster.streaming("the-search-teams-key") as traces:
        assert cluster.get("/v1/models", "second").status_code == 401
        replace(cluster.folder / "keys", "first\nsecond\n")
        replace(cluster.folder / "teams.toml", '[search]\nkey = "the-search-teams-new-key"\n')
        wait_until(lambda: cluster.get("/v1/models", "the-search-teams-new-key").is_success, "the new key")
        assert cluster.get("/v1/models", "second").is_success
        assert cluster.get("/v1/models", "the-search-teams-key").status_code == 401
        with cluster.client("the-search-teams-key") as client, pytest.raises(kvrelay.AuthenticationError):
            client.status()
    assert not traces[0].fallbacks


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("coordinator.toml", 'workers = []\n\nmax-queue = "many"\n', "is not a valid integer range. (line 3)"),
        ("coordinator.toml", 'workers = [\n"127.0.0.1:1",\n"127.', "coordinator.toml"),
        ("coordinator.toml", "", "give --workers"),
        ("teams.toml", '[search]\nkey = "the-search-teams-key"\npriority = "high"\n', "teams.toml, line 3"),
    ],
)
def test_a_bad_file_leaves_the_old_settings(cluster, name, text, words):
    good = (cluster.folder / name).read_text()
    replace(cluster.folder / name, text)
    cluster.hang_up(cluster.coordinator, until="refused to reload after SIGHUP, and the old settings stay")
    assert words in cluster.coordinator.log().rpartition("the old settings stay")[2]
    assert cluster.gauge("kvrelay_reload_refused") == 1
    assert [worker.state for worker in cluster.status().workers] == ["ready", "ready"]
    replace(cluster.folder / name, good)
    cluster.hang_up(cluster.coordinator)
    assert cluster.gauge("kvrelay_reload_refused") == 0


def test_a_setting_that_needs_a_restart_is_named(cluster):
    cluster.configure(more="max-queue = 7\nwindow = 0\n")
    cluster.hang_up(cluster.coordinator)
    assert "need a restart: max-queue\n" in cluster.coordinator.log()
    assert cluster.gauge("kvrelay_reload_needs_restart") == 1
    cluster.configure()
    cluster.hang_up(cluster.coordinator)
    assert cluster.gauge("kvrelay_reload_needs_restart") == 0


def test_a_removed_worker_loses_no_stream_and_can_come_back_by_name(cluster):
    prefill, decode = cluster.workers
    with cluster.streaming() as traces:
        cluster.configure([prefill])
        wait_until(lambda: [worker.state for worker in cluster.status().workers] != ["ready"] * 2, "it to leave")
    assert not traces[0].replayed
    cluster.wait_for_states("ready")
    for named in (f"localhost:{split_address(decode.address)[1]}", None, decode.address):
        listed = [prefill.address, *filter(None, [named])]
        replace(cluster.folder / "coordinator.toml", f"workers = {json.dumps(listed)}")
        cluster.hang_up(cluster.coordinator)
        cluster.wait_for_states(*["ready"] * len(listed))
    cluster.check_handoff()


def certificate_at(address, folder):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    context.set_alpn_protocols(["h2", "http/1.1"])
    host, port = split_address(address)
    with context.wrap_socket(socket.create_connection((host, port), 30), server_hostname=host) as connection:
        return connection.getpeercert(binary_form=True)


def test_the_token_and_the_authority_are_replaced_under_load(cluster, tmp_path):
    folder, new = cluster.folder, make_certs(tmp_path, "node") / "node"
    old_ca, new_ca = (folder / "ca.crt").read_text(), (new / "ca.crt").read_text()
    identity = {name: (new / name).read_text() for name in ("tls.key", "tls.crt")}
    with cluster.streaming() as traces:
        for step in (
            {"spare": "old-token\nnew-token", "ca.crt": old_ca + new_ca},
            {"token": "new-token", **identity},
            {"spare": "", "ca.crt": new_ca},
        ):
            for name, text in step.items():
                replace(folder / name, text)
            cluster.hang_up(*cluster.nodes)
            cluster.check_handoff()
    assert not traces[0].fallbacks

    ports = [node.options[name] for node in cluster.nodes for name in node.options.keys() & PORTS]
    expected = ssl.PEM_cert_to_DER_cert(identity["tls.crt"])
    assert [certificate_at(address, new) for address in ports] == [expected] * 6
    undrain = ["drain", cluster.workers[0].address, "--undo", "--tls-dir", new, "--cluster-token"]
    assert (invoke(*undrain, "new-token")[0], "token is missing or wrong" in invoke(*undrain, "old-token")[1]) == (
        0,
        True,
    )
    # The others must now connect afresh, to a worker that has never trusted the old authority.
    cluster.workers[1].kill()
    cluster.wait_for_states("ready", "unreachable")
    cluster.workers[1].start()
    cluster.wait_for_states("ready", "ready")
    cluster.check_handoff()


def test_a_command_at_the_wrong_port_says_so(cluster, monkeypatch):
    monkeypatch.setattr("kvrelay_cli.options.security.Client", functools.partial(kvrelay.Client, connect_timeout=0))
    worker, http = cluster.workers[0].address, cluster.coordinator.options["http"]
    node, client = ["--tls-dir", cluster.folder], ["--tls-ca", cluster.folder / "ca.crt"]
    for address, flags, words in [
        (worker, [*node, "--cluster-token-file", cluster.folder / "token"], "a worker's port"),
        (worker, node, "a worker's port"),
        (worker, client, "a port that asks for a node's certificate"),
        (worker, [], "a port that asks for a node's certificate"),
        (http, client, "an HTTP port"),
        (http, [], "an HTTP port"),
        (cluster.workers[0].options["metrics"], client, "an HTTP port"),
    ]:
        status, output = invoke("status", "--grpc", address, *flags)
        assert (status, f"{address} is {words}" in output) == (1, True), output
    assert "an API key is needed" in invoke("status", "--grpc", cluster.coordinator.address, *client)[1]


@contextmanager
def in_a_terminal(folder, *args, nohup=False):
    """Runs kvrelay as a session's leader, to which the kernel sends SIGHUP when the terminal closes."""
    ours, theirs = pty.openpty()
    script = ('trap "" HUP; ' if nohup else "") + 'exec "$@" <"$0"'
    command = ["bash", "-c", script, os.ttyname(theirs), sys.executable, "-m", "kvrelay_cli", *args]
    with (
        open(ours, "rb") as terminal,
        open(theirs, "rb"),
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield process, (folder / "log").read_text, terminal.close
        finally:
            process.kill()


@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_stops_a_server_unless_it_was_told_to_stay(tmp_path, nohup):
    (tmp_path / "settings.toml").write_text('grpc = "127.0.0.1:0"\nworkers = []')
    with in_a_terminal(tmp_path, "coordinator", "--config=settings.toml", nohup=nohup) as (
        process,
        log,
        close_terminal,
    ):
        wait_until(lambda: "serving grpc" in log(), "the server", 60)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: log().count("after SIGHUP") == 1, "a reload with the terminal open")
        close_terminal()
        if nohup:
            wait_until(lambda: log().count("after SIGHUP") == 2, "a reload with the terminal closed")
        else:
            assert process.wait(30) == 0


@pytest.mark.optin
def test_up_reloads_its_children_and_goes_with_its_terminal(tiny, tmp_path):
    (tmp_path / "keys").write_text("first")
    (tmp_path / "up.toml").write_text("slots = 2")
    flags = ["-m", tiny(), "--grpc=127.0.0.1:0", "--http=127.0.0.1:0", "--api-key-file=keys", "--config=up.toml"]
    with in_a_terminal(tmp_path, "up", *flags) as (process, log, close_terminal):
        url = wait_until(lambda: re.search(r"OpenAI API on (\S+)", log()), "the cluster", 120)[1]
        children = psutil.Process(process.pid).children()
        replace(tmp_path / "keys", "second")
        wait_until(lambda: httpx.get(f"{url}/models", headers={"x-api-key": "second"}).is_success, "the new key")
        replace(tmp_path / "up.toml", "slots = 3")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: log().count("reloaded after SIGHUP") == 4, "it and its three children to reload")
        assert "need a restart: slots" in log() and psutil.Process(process.pid).children() == children
        close_terminal()
        assert process.wait(60) == 0 and not any(child.is_running() for child in children)
