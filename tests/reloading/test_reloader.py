"""When files are read again, and what a reload refuses, without any server."""

import asyncio
import os
import shutil

import pytest

import kvrelay
from commandline import make_certs
from kvrelay_common import reloading
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.reloading import Outcomes, Reloader
from kvrelay_common.security import Security


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    monkeypatch.setattr(reloading, "_LOOK_S", 0.01)
    monkeypatch.setattr(reloading, "outcomes", fresh := Outcomes())
    return fresh


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = make_certs(tmp_path_factory.mktemp("certs"), "a", "b")
    make_certs(folder / "other", "a")
    return folder


async def until(check):
    async with asyncio.timeout(30):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def in_place(folder, text):
    (folder / "keys").write_text(text)


def by_rename(folder, text):
    """With the size and the time of the old file, as a tool that keeps times may leave it."""
    (folder / "new").write_text(text)
    os.utime(folder / "new", ns=(0, 0))
    (folder / "new").replace(folder / "keys")


def as_kubernetes(folder, text):
    (folder / f"..{text}").mkdir()
    (folder / f"..{text}/keys").write_text(text)
    (folder / "..data_tmp").symlink_to(f"..{text}")
    (folder / "..data_tmp").replace(folder / "..data")
    if not (folder / "keys").is_symlink():
        (folder / "keys").symlink_to("..data/keys")


def watching(security, scenario):
    async def main():
        reloader = Reloader()
        reloader.add(lambda: security.files, security.read_again)
        await reloader.around(lambda *_: scenario())(asyncio.Event(), print)

    asyncio.run(main())


@pytest.mark.parametrize("write", [in_place, by_rename, as_kubernetes])
def test_a_change_is_noticed_however_it_is_made(tmp_path, write):
    write(tmp_path, "key-0")
    security = Security(api_key_file=tmp_path / "keys")
    write(tmp_path, "key-1")  # between the server's start and its first look

    async def scenario():
        for key in ("key-1", "key-2"):
            await until(lambda key=key: security.keys == [key])
            if key == "key-1":
                write(tmp_path, "key-2")

    watching(security, scenario)
    security.admit_client([("x-api-key", "key-2")])
    with pytest.raises(kvrelay.AuthenticationError):
        security.admit_client([("x-api-key", "key-0")])


@pytest.mark.parametrize(
    ("text", "words"), [("", "there is no API key in"), ("new\nhush hush\n", "keys, line 2: "), (None, "No such file")]
)
def test_a_bad_file_is_refused_until_it_is_put_right(tmp_path, outcomes, caplog, text, words):
    in_place(tmp_path, "old")
    security = Security(api_key_file=tmp_path / "keys")

    async def scenario():
        (tmp_path / "keys").unlink() if text is None else by_rename(tmp_path, text)
        await until(lambda: outcomes.refusal)
        assert security.keys == ["old"]
        by_rename(tmp_path, "new")
        await until(lambda: not outcomes.refusal)

    watching(security, scenario)
    assert (security.keys, outcomes.counts["refused"] > 0) == (["new"], True)
    assert words in caplog.text and "hush" not in caplog.text


def test_a_reload_applies_whole_or_not_at_all(outcomes):
    def refuse():
        raise kvrelay.ConfigurationError("no")

    reloader, applied = Reloader(), []
    reloader.add(list, lambda: lambda: applied.append("first"))
    reloader.add(list, refuse)
    asyncio.run(reloader.reload("a test"))
    assert (applied, outcomes.counts) == ([], {"applied": 0, "refused": 1})


def test_a_pipe_is_not_read_twice(tmp_path, outcomes):
    os.mkfifo(tmp_path / "pipe")
    reloader = Reloader()
    reloader.add(lambda: [tmp_path / "pipe"], pytest.fail)
    asyncio.run(reloader.reload("a test"))
    assert "not an ordinary file" in outcomes.refusal


@pytest.mark.parametrize("dropped", ["api_key", "cluster_token", "tls_dir", "metrics_key_file"])
def test_no_reload_opens_a_server(certs, dropped):
    options = {"api_key": "a", "cluster_token": "b", "tls_dir": certs / "a", "metrics_key_file": certs / "api.key"}
    with pytest.raises(kvrelay.ConfigurationError, match="off needs a restart"):
        Security(**options).read_again({**options, dropped: None})


@pytest.mark.parametrize(
    ("copied", "words"),
    [
        (["b/tls.crt"], "not a PEM certificate and its key"),
        (["other/a/tls.crt", "other/a/tls.key"], "not signed by any authority"),
        (["other/a/ca.crt"], "not signed by any authority"),
    ],
)
def test_certificates_that_are_half_replaced_are_refused(certs, tmp_path, copied, words):
    security = Security(tls_dir=shutil.copytree(certs / "a", tmp_path / "node"))
    for file in copied:
        shutil.copy(certs / file, tmp_path / "node")
    with pytest.raises(kvrelay.ConfigurationError, match=words):
        security.read_again()


@pytest.mark.parametrize("name", ["ca.crt", "tls.crt", "tls.key"])
def test_a_certificate_that_is_half_written_is_refused(certs, tmp_path, name):
    security = Security(tls_dir=shutil.copytree(certs / "a", tmp_path / "node"))
    file = tmp_path / "node" / name
    whole = file.read_bytes()
    for text in (b"", whole[:150], *([whole + whole[:150]] if name.endswith("crt") else [])):
        file.write_bytes(text)
        with pytest.raises(kvrelay.ConfigurationError, match=name):
            security.read_again()


def test_a_spare_token_is_accepted_and_never_sent(tmp_path):
    (tmp_path / "spare").write_text("# none\n")
    security = Security(cluster_token="own", api_key="key", spare_token_file=tmp_path / "spare")
    with pytest.raises(kvrelay.AuthenticationError):
        security.admit_node([("x-api-key", "next")])
    (tmp_path / "spare").write_text("next\n")
    security.read_again()()
    security.admit_node([("x-api-key", "next")])
    assert [value for _, value in security.node.headers] == ["own"]
    (tmp_path / "spare").write_text("key\n")
    with pytest.raises(kvrelay.ConfigurationError, match="also an API key"):
        security.read_again()


def test_etcds_credentials_are_read_again(certs, tmp_path):
    shutil.copy(certs / "ca.crt", tmp_path)
    (tmp_path / "password").write_text("old")
    files = {"etcd_ca": tmp_path / "ca.crt", "etcd_password_file": tmp_path / "password"}
    config = EtcdConfig.take({"etcd": "127.0.0.1:1", "etcd_user": "us", **files})
    before = config.context.get_ca_certs()
    shutil.copy(certs / "other/ca.crt", tmp_path)
    (tmp_path / "password").write_text("new")
    config.read_again()()
    assert (config.password, config.context.get_ca_certs() != before) == ("new", True)
    assert set(files.values()) <= set(config.files)
