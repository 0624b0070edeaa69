"""Two hosts with room for one model each, behind two coordinators that wait only a moment for a worker."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import httpx
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from cluster.test_membership import Etcd
from commandline import invoke, make_certs
from coordinator.observe.test_page import QUIET, log_in
from coordinator.observe.watched import Scrape, bearer
from hosting import HostNode, put
from kvrelay import Client, ModelLoadError, ModelNotFoundError, PermissionDeniedError
from kvrelay_chaos.rig import wait_until
from kvrelay_common.network import split_address
from support import CHECKED, TOLERANCE, drift, fresh_prompt, read_tokens, reasons
from tools import program

TOKEN, KEY, KEY_OF_A = "token-5be1f0a27c44d9e3", "key-0d8a61c9b37e52f4", "key-7c20e4b1a95d3f68"
HI = [{"role": "user", "content": "Hi"}]
# It runs until it is cancelled.
ENDLESS = {"max_tokens": 10**7, "window": 256, "ignore_eos": True}


class Cluster:
    def __init__(self, stack, rig, tiny):
        self.files = {"a": tiny(), "b": tiny(seed=1)}
        self.folder = rig.folder / "models"
        self.folder.mkdir()
        for name, path in self.files.items():
            shutil.copy(path, self.folder / f"{name}.gguf")
        (self.folder / "b.toml").write_text('alias = ["second"]\nslots = 1\n')
        (self.folder / "broken.gguf").write_bytes(self.files["a"].read_bytes()[:-4096])
        (keys := rig.folder / "keys.toml").write_text(
            f'[all]\nkey = "{KEY}"\n[of-a]\nkey = "{KEY_OF_A}"\nmodels = ["a"]\n'
        )
        flags = {"cluster_token": TOKEN, "threads": 1, "ctx": 4096, "worker_port": 0}
        self.hosts = [stack.enter_context(HostNode(rig.folder, self.folder, f"host-{n}", **flags)) for n in range(2)]
        flags = {"cluster_token": TOKEN, "http": "127.0.0.1:0", "keys": keys, "worker_wait": 1, "worker_timeout": 60}
        addresses = [host.address for host in self.hosts]
        self.coordinators = [rig.coordinator(addresses, **flags), rig.coordinator(addresses[::-1], **flags)]
        self.coordinator, self.client = self.coordinators[0], self.coordinators[0].client
        self.url = f"http://{self.coordinator.options['http']}"
        self.http = stack.enter_context(
            httpx.Client(base_url=self.url, headers=bearer(KEY), trust_env=False, timeout=60)
        )

    def empty(self):
        """Waits until both coordinators see both hosts, with nothing loaded."""
        for coordinator in self.coordinators:
            coordinator.wait_for(
                lambda s: [h.state for h in s.hosts] == ["ready"] * 2 and len(s.models) == 3, "hosts", 60
            )
            coordinator.wait_idle()
        for model in self.client.models():
            self.client.unload_model(model.name)
        for coordinator in self.coordinators:
            coordinator.wait_for(lambda s: not (s.workers or any(host.models for host in s.hosts)), "empty hosts")

    def loads(self, model):
        return sum(host.loads(model) for host in self.hosts)

    def model(self, name):
        return next(model for model in self.client.models() if model.name == name)

    def listed(self, key=KEY):
        return {model["id"]: model for model in self.http.get("/models", headers=bearer(key)).json()["data"]}

    def command(self, *args):
        return invoke(*args, "--grpc", self.coordinator.address, "--cluster-token", TOKEN)

    @contextmanager
    def frozen_hosts(self):
        """Every load takes as long as the block."""
        for host in self.hosts:
            host.freeze()
        try:
            yield
        finally:
            for host in self.hosts:
                host.thaw()


@pytest.fixture(scope="module")
def module_cluster(module_rig, tiny):
    with ExitStack() as stack:
        yield Cluster(stack, module_rig, tiny)


@pytest.fixture
def cluster(module_cluster):
    module_cluster.empty()
    yield module_cluster
    for node in (*module_cluster.hosts, *module_cluster.coordinators):
        assert "Traceback" not in node.log(), node.log()


def test_clients_name_only_what_is_offered_to_their_key(cluster):
    listed = cluster.listed()
    assert {name: model["status"]["value"] for name, model in listed.items()} == dict.fromkeys(
        ["a", "b", "broken"], "unloaded"
    )
    assert (listed["b"]["aliases"], str(cluster.folder) in json.dumps(listed)) == (["second"], False)
    assert cluster.http.get("/ready").status_code == 200
    for name in ("gpt-4o", "a.gguf", str(cluster.folder / "a.gguf"), "../models/a"):
        with pytest.raises(ModelNotFoundError):
            cluster.client.generate("Hi", model=name)
        with pytest.raises(ModelNotFoundError):
            cluster.client.load_model(name)
    with Client(cluster.coordinator.address, api_key=KEY_OF_A) as client:
        assert list(cluster.listed(KEY_OF_A)) == [model.name for model in client.status().models] == ["a"]
        for name in ("b", "second"):
            with pytest.raises(ModelNotFoundError):
                client.generate("Hi", model=name)
        for call in (client.load_model, client.unload_model):
            with pytest.raises(PermissionDeniedError):
                call("a")
    assert {cluster.http.post(f"/models/{verb}", json={"model": "a"}).status_code for verb in ("load", "unload")} == {
        403
    }
    assert "asking host" not in cluster.coordinator.log()


def test_two_coordinators_load_each_model_once_and_get_its_own_answers(cluster):
    before, heard = {name: cluster.loads(name) for name in "ab"}, []

    def ask(coordinator, name, model):
        prompt = fresh_prompt(20)
        answer = coordinator.client.generate(prompt, model=name, on_progress=heard.append, **CHECKED)
        return answer.started.model == model and drift(cluster.files[model], prompt, answer) < TOLERANCE

    with ThreadPoolExecutor() as pool:
        for name, model in (("a", "a"), ("second", "b")):
            assert all(pool.map(ask, cluster.coordinators * 2, [name] * 4, [model] * 4))
    assert {name: cluster.loads(name) - before[name] for name in "ab"} == {"a": 1, "b": 1}
    assert heard[0].phase == "loading"
    assert [model.status for model in cluster.client.models()] == ["loaded", "loaded", "unloaded"]


def test_every_api_tells_of_a_load_that_outlasts_worker_wait(cluster):
    bodies = {
        "/v1/chat/completions": {"messages": HI, "max_tokens": 3, "return_progress": True},
        "/completion": {"prompt": "Hi", "n_predict": 3, "return_progress": True},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "return_progress": True},
        "/v1/messages": {"messages": HI, "max_tokens": 3},
    }
    sdk = {"api_key": KEY, "max_retries": 0}
    gpt = openai.OpenAI(base_url=f"{cluster.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **sdk)
    claude = anthropic.Anthropic(base_url=cluster.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **sdk)
    streams = [
        gpt.chat.completions.stream(model="a", messages=HI, max_tokens=3, extra_body={"return_progress": True}),
        gpt.responses.stream(model="a", input="Hi", max_output_tokens=16),
        claude.messages.stream(model="a", messages=HI, max_tokens=3),
        *(cluster.http.stream("POST", path, json={"model": "a", "stream": True, **bodies[path]}) for path in bodies),
    ]
    with gpt, claude, ExitStack() as stack, ThreadPoolExecutor(len(streams) + 1) as pool:
        with cluster.frozen_hosts():
            whole = pool.submit(cluster.http.post, "/tokenize", json={"model": "a", "content": "Hi"})
            # Entering a stream waits for its headers.
            chat, response, message, *raw = pool.map(stack.enter_context, streams)
            scrape = Scrape(cluster.http.get("/metrics", headers=bearer(TOKEN)))
            assert [scrape(f"model_{name}", model="a") for name in ("ready", "queued", "running")] == [0, 8, 0]
        assert whole.result().json()["tokens"]
        assert chat.until_done().current_completion_snapshot.choices[0].finish_reason
        events = list(response)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events].count("response.created") == 1
        assert events[-1].response.usage.output_tokens
        assert message.get_final_message().usage.output_tokens
        for (path, body), stream in zip(bodies.items(), raw, strict=True):
            text = stream.read().decode()
            assert ": loading the model, 0%\n" in text and '"error":{' not in text, path
            assert ('"phase":"loading"' in text) == ("return_progress" in body), path


def test_a_model_that_fails_gives_its_reason_until_an_operator_mends_it(cluster):
    with pytest.raises(ModelLoadError, match=r"broken could not be loaded on host-\d: .*broken.gguf") as raised:
        cluster.client.generate("Hi", model="broken")
    tries = cluster.loads("broken")
    refused = cluster.http.post("/v1/completions", json={"model": "broken", "prompt": "Hi", "stream": True})
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, raised.value.message)
    assert (cluster.listed()["broken"]["status"]["failed"], cluster.loads("broken")) == (True, tries)
    assert str(cluster.folder) not in raised.value.message
    assert "outcome=model_load_failed api=completions model=broken" in cluster.coordinator.log()
    status, output = cluster.command("models", "load", "broken")
    assert (status, "could not be loaded: " in output) == (1, True), output

    put(cluster.files["a"], cluster.folder / "broken.gguf")
    wait_until(lambda: not cluster.model("broken").failure, "the new file")
    assert cluster.command("models", "load", "broken", "--on-host", "host-1")[1].startswith("host-1 has loaded broken")
    assert cluster.command("models")[1].splitlines()[3].split()[:3] == ["broken", "loaded", "1"]
    assert ["host-1", cluster.hosts[1].address, "ready", "1", "broken"] in map(
        str.split, cluster.command("status")[1].splitlines()
    )

    def post(verb):
        return cluster.http.post(f"/models/{verb}", json={"model": "broken"}, headers=bearer(TOKEN))

    assert "already running" in post("load").json()["error"]["message"]
    assert (post("unload").json()["success"], post("unload").status_code) == (True, 400)


def test_a_backlog_gets_a_replica_and_unloading_cuts_no_stream(cluster):
    with cluster.client.stream("Hi", model="b", **ENDLESS) as endless:
        read_tokens(endless, 1)
        prompt = fresh_prompt(20)
        answer = cluster.client.generate(prompt, model="b", **CHECKED)
        assert (cluster.model("b").workers, drift(cluster.files["b"], prompt, answer) < TOLERANCE) == (2, True)
        assert cluster.command("models", "unload", "b", "--no-wait")[0] == 0
        status = cluster.coordinator.wait_for(lambda s: len(s.workers) == 1, "the idle replica's end")
        assert (status.running, [held.state for host in status.hosts for held in host.models]) == (1, ["unloading"])


@pytest.mark.optin
def test_the_page_shows_models_and_hosts_and_loads_one_for_its_prompt(cluster):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=QUIET) as b,
    ):
        tab = b.new_page()
        tab.goto(cluster.url)
        log_in(tab, KEY)
        expect(tab.locator("#health")).to_have_text("2 of 2 hosts ready")
        tab.get_by_label("Model", exact=True).select_option("b")
        tab.get_by_label("Try a prompt").fill("Hi")
        with cluster.frozen_hosts():
            tab.get_by_role("button", name="Send").click()
            expect(tab.locator("#answer-note")).to_have_text("loading the model: 0%")
            expect(tab.locator(".model", has_text="second")).to_contain_text("1 queued")
        expect(tab.locator(".model", has_text="second")).to_contain_text("1 worker")
        expect(tab.locator("#hosts")).to_contain_text("b · holds up to 1")


def test_a_dying_hosts_stream_goes_on_where_the_model_can_be_loaded(cluster):
    def hear(progress):
        heard.append(progress)
        if held and progress.phase == "loading":
            held.pop().thaw()

    # Nothing holds the stream back, so its worker is found before it begins.
    cluster.client.generate("Hi", model="a", max_tokens=1)
    status = cluster.client.status()
    (dying,) = (host for host in status.hosts if host.models)
    node = next(host for host in cluster.hosts if host.name == dying.id)
    worker = node.listener_on(split_address(status.workers[0].address)[1])
    prompt, heard, held = fresh_prompt(20), [], []
    stream = cluster.client.stream(
        prompt, model="a", on_progress=hear, **{**CHECKED, "max_tokens": 1500, "logprobs": 2}
    )
    read_tokens(stream, 1)
    worker.suspend()  # or it may see its host go, and hand the stream back in the moment before it is killed
    heard.clear()
    # A tiny model could load between two reports, so the other host waits for the first.
    held += (host for host in cluster.hosts if host is not node)
    held[0].freeze()
    node.kill()
    answer = stream.result()
    assert reasons(answer) == ["decode_lost"] and not answer.trace.decode_worker.startswith(dying.id)
    assert drift(cluster.files["a"], prompt, answer) < TOLERANCE
    assert "loading" in {progress.phase for progress in heard}
    node.start()
    cluster.empty()


@pytest.mark.optin
def test_hosts_found_by_etcd_and_by_name_hand_off_under_mutual_tls(rig, tiny, tmp_path):
    etcd, tls = Etcd(tmp_path), {"tls_dir": make_certs(tmp_path / "certs", "node") / "node"}
    (folder := tmp_path / "models").mkdir()
    shutil.copy(tiny(), folder / "a.gguf")
    flags = {"threads": 1, "ctx": 1024, "worker_port": 0, **tls}
    with (
        etcd.running(),
        HostNode(tmp_path, folder, "listed", etcd=etcd.url, role="decode", **flags) as listed,
        HostNode(tmp_path, folder, "named", role="prefill", **flags) as named,
    ):
        name = named.address.replace("127.0.0.1", "localhost")
        coordinator = rig.coordinator([name, named.address], etcd=etcd.url, route="remote", **tls)
        coordinator.wait_for(
            lambda status: sorted(host.id for host in status.hosts) == ["listed", "named"], "hosts", 60
        )

        def handed_off():
            answer = coordinator.client.generate(prompt := fresh_prompt(300), **CHECKED)
            assert drift(tiny(), prompt, answer) < TOLERANCE
            return answer.trace if answer.trace.route == "remote" else None

        trace = wait_until(handed_off, "a prefill worker", 60)
        assert (trace.prefill_worker, trace.decode_worker, trace.decode_evaluated) == ("named/a", "listed/a", 0)
        assert listed.drain() == 0
        coordinator.wait_for(lambda status: [worker.id for worker in status.workers] == ["named/a"], "its worker to go")
