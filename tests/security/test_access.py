"""A cluster with TLS, certificates, a token and API keys: who gets in, and each way of being refused."""

import asyncio
import ssl
import subprocess
import sys

import grpc
import httpx
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import kvrelay
from commandline import invoke, make_certs
from kvrelay._credentials import Credentials
from kvrelay.v1 import inference_pb2, operator_pb2, worker_pb2
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from support import Pair, fresh_prompt

KEYS = ["first-key-7f3a", "second-key-91bc"]
TOKEN = "token-5d20e6"
ONE_TRY = {"connect_timeout": 0}


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = make_certs(tmp_path_factory.mktemp("certs"), "node")
    (folder / "keys").write_text("# two teams\r\n" + "\r\n\r\n".join(KEYS), "utf-8-sig")
    (folder / "token").write_text(TOKEN + "\n")
    make_certs(folder / "other", "node")
    return folder


@pytest.fixture(scope="module")
def module_pair(module_rig, tiny, certs):
    node = {"tls_dir": str(certs / "node"), "cluster_token_file": str(certs / "token")}
    front = {"api_key_file": certs / "keys", "http": "127.0.0.1:0", "log_level": "debug"}
    return Pair.start(module_rig, tiny(), coordinator=node | front, **node)


@pytest.fixture
def connect(pair, certs):
    return lambda kind=kvrelay.Client, **options: kind(
        pair.coordinator.address, **{"tls_ca": certs / "ca.crt", **ONE_TRY, **options}
    )


@pytest.fixture
def web(pair, certs):
    context = ssl.create_default_context(cafile=certs / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13
    with httpx.Client(base_url=f"https://{pair.coordinator.options['http']}", verify=context, trust_env=False) as web:
        yield web


@pytest.fixture(scope="module")
def saved(module_pair, tmp_path_factory):
    module_pair.client.save_state(path := tmp_path_factory.mktemp("state") / "prompt.kv", fresh_prompt(2000))
    return path


def outcomes(address, file, **credentials):
    """The status of every method in a proto file, called with an empty message."""
    codes = {}
    channel = Credentials(**credentials).open(grpc, address, ())
    for service in file.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            call = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]), timeout=30)
            try:
                next(call)
                codes[method.name] = "OK"
            except grpc.RpcError as error:
                codes[method.name] = error.code().name
    channel.close()
    return codes


def test_a_handoff_crosses_mutual_tls(pair):
    trace = pair.checked(fresh_prompt(600)).trace
    assert (trace.route, trace.prefill_evaluated, trace.decode_evaluated) == ("remote", 600, 0)
    pair.coordinator.wait_for(lambda status: [link.state for link in status.links] == ["reachable"] * 2, "the links")


@pytest.mark.parametrize("key", [None, "wrong", KEYS[0][:-1], KEYS[0] + "0"])
def test_every_call_of_the_coordinator_refuses_a_bad_key(pair, certs, connect, key):
    for file in (inference_pb2, operator_pb2):
        codes = outcomes(pair.coordinator.address, file, tls_ca=certs / "ca.crt", api_key=key)
        assert set(codes.values()) == {"UNAUTHENTICATED"}
    with connect(api_key=key) as client, pytest.raises(kvrelay.AuthenticationError, match="wrong" if key else "needed"):
        client.generate("a")


def test_an_api_key_serves_but_does_not_operate(connect, saved):
    for key in KEYS:
        with connect(api_key=key) as client:
            assert len(client.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2
    for token in (None, KEYS[0], "wrong"):
        with connect(api_key=KEYS[0], cluster_token=token) as client:
            for call, argument in [
                (client.drain, "decode-0"),
                (client.undrain, "decode-0"),
                (client.load_state, saved),
            ]:
                with pytest.raises(kvrelay.PermissionDeniedError, match="cluster token"):
                    call(argument)
            assert all(worker.healthy for worker in client.status().workers)
    with connect(cluster_token=TOKEN) as client:
        assert client.load_state(saved).n_tokens == 2000


def test_the_async_client(connect, saved):
    async def use():
        async with connect(kvrelay.AsyncClient) as client:
            with pytest.raises(kvrelay.AuthenticationError):
                await client.generate("a")
        async with connect(kvrelay.AsyncClient, api_key=KEYS[1]) as client:
            assert len((await client.generate("a", max_tokens=2, ignore_eos=True)).tokens) == 2
            for _ in range(100):  # the refusal races with the upload
                with pytest.raises(kvrelay.PermissionDeniedError):
                    await client.load_state(saved)
        async with connect(kvrelay.AsyncClient, cluster_token=TOKEN) as client:
            assert (await client.load_state(saved)).n_tokens == 2000
            assert await client.drain("prefill-0") == 0
            await client.undrain("prefill-0")

    asyncio.run(use())


def test_a_client_checks_the_coordinator(connect, certs):
    for options, words in [
        ({"tls_ca": None}, "need TLS"),
        ({"tls_ca": certs / "other" / "ca.crt"}, "CERTIFICATE_VERIFY_FAILED"),
        ({"tls_name": "elsewhere.test"}, "(?i)hostname|peer name"),
    ]:
        with connect(api_key=KEYS[0], **options) as client, pytest.raises(kvrelay.UnavailableError, match=words):
            client.status()


def test_health_is_open_and_reflection_is_not(pair, certs):
    with Credentials(tls_ca=certs / "ca.crt").open(grpc, pair.coordinator.address, ()) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        assert reflect(iter([request])).code() is grpc.StatusCode.UNAUTHENTICATED
        (listed,) = reflect(iter([request]), metadata=[("authorization", f"Bearer {KEYS[0]}")])
        assert "kvrelay.v1.OperatorService" in [service.name for service in listed.list_services_response.service]


def test_every_call_of_a_worker_needs_the_certificate_and_the_token(pair, certs):
    foreign = {"tls_dir": certs / "other" / "node", "tls_ca": certs / "ca.crt"}
    for credentials, code in [
        ({"cluster_token": TOKEN}, "UNAVAILABLE"),
        ({"cluster_token": TOKEN, "tls_ca": certs / "ca.crt"}, "UNAVAILABLE"),
        ({"cluster_token": TOKEN, **foreign}, "UNAVAILABLE"),
        ({"tls_dir": certs / "node"}, "UNAUTHENTICATED"),
        ({"tls_dir": certs / "node", "cluster_token": "wrong"}, "UNAUTHENTICATED"),
        ({"tls_dir": certs / "node", "api_key": KEYS[0]}, "UNAUTHENTICATED"),
    ]:
        codes = outcomes(pair.decode.address, worker_pb2, **credentials)
        codes |= outcomes(pair.decode.address, operator_pb2, **credentials)
        assert (set(codes.values()), {"ResetSlot", "Transfer", "Drain"} <= codes.keys()) == ({code}, True)
    channel = Credentials(tls_dir=certs / "node", cluster_token=TOKEN).open(grpc, pair.decode.address, ())
    assert not WorkerServiceStub(channel).ResetSlot(worker_pb2.ResetSlotRequest(lease=b"none")).was_held
    channel.close()


def test_http(web, pair):
    for headers in [{}, {"authorization": "Bearer no"}, {"authorization": f"Basic {KEYS[0]}"}, {"x-api-key": b"\xff"}]:
        for method, path in [
            ("GET", "/v1/models"),
            ("POST", "/v1/completions"),
            ("GET", "/health/../x"),
            ("GET", "/x"),
        ]:
            response = web.request(method, path, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert response.json()["error"]["code"] == "invalid_api_key"
    for headers in [
        {"authorization": f"Bearer {KEYS[0]}"},
        {"authorization": f"bearer {KEYS[1]}"},
        {"x-api-key": KEYS[1]},
    ]:
        assert web.get("/v1/models", headers=headers).status_code == 200
    assert [web.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    with pytest.raises(httpx.TransportError):
        web.get(f"http://{pair.coordinator.options['http']}/health")

    client = openai.OpenAI(base_url=web.base_url.join("/v1"), api_key=KEYS[0], http_client=web)
    assert list(
        client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}], max_tokens=2, stream=True)
    )
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_every_client_command_takes_the_credentials(pair, certs, saved, tmp_path):
    reach = ["--grpc", pair.coordinator.address, "--tls-ca", certs / "ca.crt"]
    key, token = ["--api-key-file", certs / "keys"], ["--cluster-token-file", certs / "token"]
    for command in (
        ["generate", "a", "--raw", "--max-tokens", 1],
        ["status"],
        ["verify", "--max-tokens", 2],
        ["state", "save", tmp_path / "a.kv", "a", "--raw"],
    ):
        assert invoke(*command, *reach) == (1, "Error: an API key is needed, as `authorization: Bearer KEY`\n")
        assert invoke(*command, *reach, *key)[0] == 0
    chat = [sys.executable, "-m", "kvrelay_cli", "chat", *reach, *key]
    assert subprocess.run(chat, stdin=subprocess.DEVNULL).returncode == 0
    assert "API key is needed" in invoke("chat", *reach)[1]
    assert invoke("status", *reach, KVRELAY_API_KEY=KEYS[1])[0] == 0
    for command in (["state", "load", saved], ["drain", "decode-0", "--undo"]):
        assert "operator's call" in invoke(*command, *reach, *key)[1]
        assert invoke(*command, *reach, *token)[0] == 0
    direct = ["drain", pair.decode.address, "--undo", "--tls-dir", certs / "node"]
    assert (invoke(*direct)[0], invoke(*direct, *token)[0]) == (1, 0)


def test_bench_takes_the_credentials(pair, certs):
    url = f"ours=https://{pair.coordinator.options['http']}"
    bench = ["bench", "--url", url, "--workload", "mixed", "--repeats", 1, "--requests", 2, "--prompt-tokens", 32]
    status, output = invoke(*bench, "--tls-ca", certs / "ca.crt", "--api-key", KEYS[0], "--json")
    assert (status, '"medians": {"ours"' in output) == (0, True)
    status, output = invoke(*bench, "--tls-ca", certs / "ca.crt", "--api-key", "mistyped")
    assert (status, "401" in output, "mistyped" in output) == (1, True, False)
    assert "CERTIFICATE_VERIFY_FAILED" in invoke(*bench, "--api-key", KEYS[0])[1]


def test_up_keeps_secrets_and_prompts_out_of_logs_and_command_lines(tiny, certs, monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "for-another-cluster")
    options = {"api_key": KEYS, "cluster_token": TOKEN, "tls_dir": certs / "node", "log_level": "debug"}
    with kvrelay.LocalCluster(tiny(), route="remote", **options) as cluster:
        assert cluster.client.generate("a private prompt", max_tokens=2).trace.route == "remote"
        with pytest.raises(kvrelay.InvalidRequestError):
            cluster.client.generate("a private prompt", grammar="a private grammar")
        with httpx.Client(verify=ssl.create_default_context(cafile=certs / "ca.crt"), trust_env=False) as web:
            for key, status in [(KEYS[1], 200), ("for-another-cluster", 401)]:
                body = {"prompt": "a private prompt", "max_tokens": 1}
                response = web.post(f"{cluster.base_url}/completions", json=body, headers={"x-api-key": key})
                assert response.status_code == status
        (up,) = [child for child in psutil.Process().children() if "up" in child.cmdline()]
        lines = [" ".join(process.cmdline()) for process in (up, *up.children())]
        logs = cluster.logs()
    assert (len(lines), "DEBUG" in logs) == (4, True)
    for secret in (*KEYS, TOKEN, "private", "for-another-cluster"):
        assert secret not in "".join([logs, *lines])


def test_a_key_alone_also_closes_the_workers_of_up(tiny, certs):
    node = certs / "node"
    flags = ["--prefill=0", "--api-key", KEYS[0], "--tls-cert", node / "tls.crt", "--tls-key", node / "tls.key"]
    command = [sys.executable, "-m", "kvrelay_cli", "up", "--model", tiny(), "--grpc=[::1]:0", "--http=off", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            with kvrelay.Client(up.stdout.readline().split()[-1], api_key=KEYS[0], tls_ca=node / "ca.crt") as client:
                (worker,) = client.status().workers
                assert set(outcomes(worker.address, worker_pb2).values()) == {"UNAUTHENTICATED"}
                with pytest.raises(kvrelay.PermissionDeniedError):
                    client.drain(worker.id)
        finally:
            up.terminate()


def test_a_token_with_one_way_tls_and_another_certificate_in_front(rig, tiny, certs):
    public = certs / "other" / "node"
    worker = rig.worker(tiny(), "both", tls_dir=str(certs / "node"), mutual_tls=False, cluster_token=TOKEN)
    front = {"front_cert": public / "tls.crt", "front_key": public / "tls.key"}
    coordinator = rig.coordinator(tls_ca=certs / "ca.crt", cluster_token=TOKEN, **front)
    with kvrelay.Client(coordinator.address, tls_ca=public / "ca.crt") as client:
        assert client.generate("a", max_tokens=1).trace.decode_worker == worker.name
        with pytest.raises(kvrelay.PermissionDeniedError):
            client.drain(worker.name)
    coordinator.kill()
    assert set(outcomes(worker.address, worker_pb2, tls_ca=certs / "ca.crt").values()) == {"UNAUTHENTICATED"}
