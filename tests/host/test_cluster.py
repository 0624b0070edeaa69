"""Hosts in a cluster, with the kinds of model and of trouble that the other tests leave out."""

import asyncio
import functools
import shutil
import signal

import gguf
import httpx
import pytest

import kvrelay
from cluster.test_membership import Etcd, free_port
from commandline import invoke, make_certs
from hosting import Attendant, HostNode, put
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import wait_until
from kvrelay_cli.host import process
from kvrelay_cli.host.room import Trouble
from pictures import asking, image_drift, noise, saved
from support import CHECKED, TOLERANCE, drift, fresh_prompt, read_tokens

pytestmark = pytest.mark.optin


@pytest.fixture
def models(tmp_path, tiny):
    (folder := tmp_path / "models").mkdir()
    shutil.copyfile(tiny(), folder / "a.gguf")
    return folder


@pytest.fixture
def host(tmp_path, models):
    with HostNode(tmp_path, models, models_max=2, threads=1, ctx=32768) as host:
        yield host
        assert "Traceback" not in host.log(), host.log()


def client_of(rig, *hosts, **options):
    coordinator = rig.coordinator([host.address for host in hosts], **options)
    coordinator.wait_for(lambda status: len(status.hosts) == len(hosts) and coordinator.client.models(), "the hosts")
    return coordinator.client


def test_split_models_projectors_and_encoders_that_appear_are_served(rig, host, models, tiny, monkeypatch):
    client, whole, vision = client_of(rig, host), tiny(), tiny("gemma3")
    (models / "g").mkdir()
    shutil.copyfile(vision, models / "g/see.gguf")
    projector = tiny_models.write_projector(models / "g/mmproj-F16.gguf", "gemma3")
    tiny_models.write_encoder(models / "embed.gguf")
    monkeypatch.setattr(gguf, "GGUFWriter", functools.partial(gguf.GGUFWriter, split_max_tensors=8))
    tiny_models.write(models / "split.gguf", "llama")
    assert len(list(models.glob("split-*-of-*.gguf"))) > 1
    wait_until(lambda: {model.name for model in client.models()} == {"a", "see", "embed", "split"}, "the models")

    prompt, image = fresh_prompt(20), saved(noise())
    assert drift(whole, prompt, client.generate(prompt, model="split", **CHECKED)) < TOLERANCE
    chat = {"messages": asking("What is it?", image), "model": "see"}
    answer = client.generate(**chat, **CHECKED)
    assert image_drift(vision, projector, client.tokenize(**chat), [image], answer) < TOLERANCE
    assert len(client.embed(["one", "two"], model="embed").vectors) == 2
    assert str(models) not in repr(client.status())


def test_new_weights_serve_while_a_stream_ends_on_the_old(rig, host, models, tiny):
    client, prompt = client_of(rig, host), fresh_prompt(20)
    with client.stream(prompt, model="a", max_tokens=30_000, ignore_eos=True) as stream:
        next(stream)
        put(tiny(seed=1), models / "a.gguf")
        while (answer := client.generate(prompt, model="a", **CHECKED)).started.weights == stream.started.weights:
            read_tokens(stream, 20)
        assert drift(tiny(seed=1), prompt, answer) < TOLERANCE
        read_tokens(stream, 1000)
        assert "unloaded a" not in host.log()
    wait_until(lambda: "unloaded a" in host.log(), "the old worker to stop")


def test_a_file_that_is_written_in_place_is_loaded_afresh(rig, host, models, tiny):
    client, prompt = client_of(rig, host), fresh_prompt(20)
    client.generate(prompt, model="a", max_tokens=1)
    shutil.copyfile(tiny(seed=1), models / "a.gguf")
    assert drift(tiny(seed=1), prompt, client.generate(prompt, model="a", **CHECKED)) < TOLERANCE


def test_a_stream_goes_on_when_its_host_is_drained(rig, host, models, tmp_path):
    with HostNode(tmp_path, models, "other", threads=1, ctx=32768) as other:
        client = client_of(rig, host, other)
        with client.stream(fresh_prompt(20), model="a", max_tokens=30_000, ignore_eos=True) as stream:
            next(stream)
            first, second = (host, other) if host.loads("a") else (other, host)
            status, output = invoke("drain", first.address)
            assert (status, "1 running request(s) moved" in output) == (0, True), output
            while "loaded a" not in second.log():
                read_tokens(stream, 20)
            read_tokens(stream, 3000)
        assert (first.loads("a"), first.drain()) == (1, 0)


def test_hosts_in_etcd_hand_off_under_tls(rig, models, tiny, tmp_path):
    etcd, certs = Etcd(tmp_path), make_certs(tmp_path / "certs", "127.0.0.1")
    common = {"etcd": etcd.url, "tls_dir": certs / "127.0.0.1"}
    with (
        etcd.running(),
        HostNode(tmp_path, models, "p", role="prefill", threads=1, **common) as prefill,
        HostNode(tmp_path, models, "d", role="decode", threads=1, **common) as decode,
    ):
        coordinator, prompt = rig.coordinator([], route="remote", **common), fresh_prompt(600)
        for host in (prefill, decode):
            with Attendant(host.address, tls_dir=common["tls_dir"]) as attendant:
                attendant.want("a")
                attendant.until_loaded("a")
        coordinator.wait_for(lambda status: [worker.healthy for worker in status.workers] == [True] * 2, "two workers")
        answer = coordinator.client.generate(prompt, model="a", **CHECKED)
        assert (answer.trace.prefill_worker, answer.trace.decode_worker) == ("p/a", "d/a")
        assert drift(tiny(), prompt, answer) < TOLERANCE


def test_a_worker_has_its_port_and_metrics_follows_a_new_token_and_goes_when_idle(tmp_path, models):
    (token := tmp_path / "token").write_text("first")
    port, metrics = free_port(), f"127.0.0.1:{free_port()}"
    options = {"worker_port": port, "metrics": metrics, "cluster_token_file": token, "idle_unload": 0.5, "threads": 1}

    def admits(address, secret):
        with kvrelay.Client(address, cluster_token=secret) as client:
            try:
                client.undrain("")
            except kvrelay.AuthenticationError:
                return False
        return True

    with HostNode(tmp_path, models, **options) as host, Attendant(host.address, cluster_token="first") as attendant:
        attendant.want("a")
        assert attendant.until_loaded("a").workers[0].port == port
        assert httpx.get(f"http://{metrics}/ready", trust_env=False).is_success
        token.write_text("second")
        host.child.process.send_signal(signal.SIGHUP)
        for address in (host.address, f"127.0.0.1:{port}"):
            wait_until(functools.partial(admits, address, "second"), "the new token")
            assert not admits(address, "first")
        attendant.want()
        attendant.until("a", lambda model: not model.workers)
        assert (host.loads("a"), "unloading a: it is idle" in host.log()) == (1, True)


def test_a_model_that_does_not_fit_is_tried_alone_before_it_fails(host, models, tiny):
    with Attendant(host.address) as attendant:
        attendant.want("a")
        attendant.until_loaded("a")
        (models / "vast.toml").write_text(f"ctx = {1 << 30}\ncache-type-k = 'f32'")
        put(tiny(width=256), models / "vast.gguf")
        attendant.want("vast")
        assert "--ctx" in attendant.until("vast", lambda model: model.failure).failure
        assert (host.loads("vast"), attendant.models["a"].status) == (2, "unloaded")


def test_a_frozen_worker_is_killed(monkeypatch):
    async def freeze():
        frozen = await process.Process.start()
        frozen.signal(signal.SIGSTOP)
        assert [news async for news in frozen.news()] == []
        return await frozen.ending()

    monkeypatch.setattr(process, "_MOST_SILENT_S", 1)
    assert asyncio.run(freeze()) == (-signal.SIGKILL, "the worker was silent for 1 s", Trouble.ACCIDENT)
