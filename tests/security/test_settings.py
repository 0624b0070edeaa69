"""What a server refuses to start with, and `kvrelay certs`."""

import asyncio
import shutil
import stat
from contextlib import nullcontext

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvrelay
from commandline import invoke, make_certs
from kvrelay._credentials import Credentials
from kvrelay_common import certificates
from kvrelay_common.network import Listener, open_channel
from kvrelay_common.security import Security

WORKER = ["worker", "--model", "never-opened.gguf"]
COORDINATOR = ["coordinator", "--workers", "127.0.0.1:1"]


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    return make_certs(tmp_path_factory.mktemp("certs"), "a", "b")


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A refusal comes before anything is served, so the process's own logging and signals can be left alone."""
    for name in ("worker", "coordinator", "up"):
        monkeypatch.setattr(f"kvrelay_cli.commands.{name}.start_logging", lambda *_: None)
    for name in ("worker", "coordinator"):
        monkeypatch.setattr(
            f"kvrelay_cli.commands.{name}.run_server",
            lambda serve, supervised: asyncio.run(serve(asyncio.Event(), pytest.fail)),
        )


def refusal(*args):
    status, output = invoke(*args)
    assert status == 1, output
    return output


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_beyond_loopback_a_server_needs_credentials(address, certs):
    server_tls = ["--tls-cert", certs / "a/tls.crt", "--tls-key", certs / "a/tls.key"]
    for args in (
        [*WORKER, "--listen", address],
        [*WORKER, "--listen", address, *server_tls],
        [*WORKER, "--listen", address, "--tls-dir", certs / "a", "--no-mutual-tls"],
        [*COORDINATOR, "--grpc", address],
        [*COORDINATOR, "--http", address],
        [*COORDINATOR, "--grpc", address, "--cluster-token", "nodes-only", "--tls-dir", certs / "a"],
        ["up", "--model", "never-opened.gguf", "--http", address],
    ):
        assert f"anyone who reaches {address} could use it" in refusal(*args)


def test_what_lets_it_start(certs, caplog):
    for address in ("127.0.0.1:1", "127.8.9.10:1", "[::1]:1", "localhost:1"):
        Security().check_worker(address)
    Security(tls_dir=certs / "a").check_worker("0.0.0.0:1")
    Security(tls_dir=certs / "a", api_key="key").check_front("0.0.0.0:1")
    assert not caplog.messages
    Security(cluster_token="token").check_worker("0.0.0.0:1")
    Security(insecure=True).check_front("0.0.0.0:1")
    assert [message.split(":1 ")[1][:10] for message in caplog.messages] == ["has no TLS", "is open to"]


def test_insecure_waives_no_key():
    with pytest.raises(kvrelay.AuthenticationError):
        Security(insecure=True, api_key="key").admit_client([])
    with pytest.raises(kvrelay.PermissionDeniedError, match="started without one"):
        Security(insecure=True, api_key="key").admit_operator([("x-api-key", "key")])


def test_bad_settings_are_named_and_secrets_are_not(certs, tmp_path):
    (tmp_path / "empty").write_text("# none yet\n\n")
    (tmp_path / "two").write_text("hush-1\nhush-2\n")
    authority = certificates.new_authority()
    old = certificates.issue(authority, ["old"], 0)
    (tmp_path / "old.pem").write_bytes(old.cert_pem + old.key_pem)
    locked = serialization.BestAvailableEncryption(b"hush")
    (tmp_path / "locked").write_bytes(
        old.key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )
    cert, old_cert = ["--tls-cert", certs / "a/tls.crt"], ["--tls-cert", tmp_path / "old.pem"]
    for flags, words in [
        (["--api-key", ""], "API key is empty"),
        (["--api-key", "hush,"], "ASCII characters"),
        (["--api-key", "hush hush"], "without spaces"),
        (["--cluster-token", "hushé"], "ASCII characters"),
        (["--api-key-file", tmp_path / "empty"], "no API key in"),
        (["--api-key-file", tmp_path / "nowhere"], "nowhere: No such file"),
        (["--cluster-token-file", tmp_path / "two"], "one cluster token, not 2"),
        (["--api-key", "hush", "--cluster-token", "hush"], "also an API key"),
        (cert, "needs its key"),
        ([*cert, "--tls-key", certs / "b/tls.key"], "not a PEM certificate and its key"),
        ([*old_cert, "--tls-key", tmp_path / "locked"], "has a passphrase"),
        ([*old_cert, "--tls-key", tmp_path / "old.pem"], "is valid only from"),
        (["--tls-ca", tmp_path / "two"], "holds no PEM certificate"),
        (["--tls-dir", tmp_path], "ca.crt: No such file"),
        (["--operator-grpc", "127.0.0.1:0"], "needs mutual TLS"),
        (["--etcd", "root:hush@127.0.0.1:1"], "takes no user or password"),
        (["--etcd", "127.0.0.1"], "is not host:port"),
        (["--etcd", "http://127.0.0.1:1", "--etcd-ca", certs / "ca.crt"], "should start with https://"),
        (["--etcd", "127.0.0.1:1", "--etcd-password", "hush"], "--etcd-user"),
    ]:
        output = refusal(*COORDINATOR, *flags)
        assert (words in output, "hush" in output) == (True, False), output
    assert "needs a certificate" in refusal(*WORKER, "--tls-ca", certs / "ca.crt")
    assert "not an address that another host can call" in refusal(*WORKER, "--advertise", "0.0.0.0:50061")
    assert "--workers, --etcd or both" in invoke("coordinator")[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_key_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# café\r\n one \r\n\r\ntwo".encode(encoding))
    assert Credentials(api_key="a, b", api_key_file=tmp_path / "keys").keys == ["a", "b", "one", "two"]


@pytest.mark.parametrize("data", [b"hush\xffkey", b"hush\xc3", "hush".encode("utf-16") + b"k"])
def test_a_damaged_secret_is_refused_and_not_altered(tmp_path, data):
    (tmp_path / "secret").write_bytes(data)
    with pytest.raises(kvrelay.ConfigurationError, match=r"metrics key in \S+ is damaged"):
        Security(metrics_key_file=tmp_path / "secret")


@pytest.mark.parametrize("store", ["SSL_CERT_FILE", "SSL_CERT_DIR", None])
def test_tls_alone_trusts_the_systems_authorities(certs, tmp_path, monkeypatch, store):
    shutil.copy(certs / "ca.crt", tmp_path / "0123abcd.0")
    if store:
        monkeypatch.setenv(store, str(tmp_path if store == "SSL_CERT_DIR" else certs / "ca.crt"))

    async def check():
        listener = Listener("127.0.0.1:0", [], tls=Security(tls_dir=certs / "a").front_tls())
        await listener.server.start()
        try:
            async with open_channel(listener.address, Credentials(tls=True)) as channel:
                await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        finally:
            await listener.stop(None)

    with nullcontext() if store else pytest.raises(grpc.RpcError, match="CERTIFICATE_VERIFY_FAILED"):
        asyncio.run(check())


def test_certs_adds_nodes_to_its_authority_and_overwrites_nothing(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    make_certs(tmp_path, "gpu1,10.0.0.1,[fd00::1]")
    before = contents()
    private = {path.name for path in before if stat.S_IMODE(path.stat().st_mode) == 0o600}
    assert private >= {"ca.key", "tls.key", "cluster.token", "api.key"}
    assert certificates.hosts_of(before[tmp_path / "gpu1/tls.crt"])[:3] == ["gpu1", "10.0.0.1", "fd00::1"]

    assert "--renew" in refusal("certs", "--out", tmp_path, "gpu2", "gpu1")
    for bad in ("../up", "gpu2:50061", "two words", "", "ca.key"):
        assert invoke("certs", "--out", tmp_path, bad)[0] == 2
    assert contents() == before

    make_certs(tmp_path, "--renew", "gpu1", "*.pods.test")
    changed = {str(path.relative_to(tmp_path)) for path, data in contents().items() if data != before.get(path, data)}
    assert changed == {"gpu1/tls.crt", "gpu1/tls.key"}
    authority = x509.load_pem_x509_certificate(before[tmp_path / "ca.crt"])
    x509.load_pem_x509_certificate(contents()[tmp_path / "_.pods.test/tls.crt"]).verify_directly_issued_by(authority)

    (tmp_path / "ca.key").unlink()
    assert "ca.key: No such file" in refusal("certs", "--out", tmp_path, "gpu3")
