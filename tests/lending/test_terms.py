"""Who gets a loan, and what the others are told."""

import dataclasses
import select
import socket
import threading
from pathlib import Path

import pytest

from commandline import invoke, make_certs
from kvrelay_chaos.rig import wait_until
from kvrelay_common.network import split_address
from kvrelay_worker.engine import library, remote
from kvrelay_worker.errors import ModelError
from kvrelay_worker.lending import commands, terms
from kvrelay_worker.lending.borrower.dialing import Dial, borrow
from kvrelay_worker.lending.channel import Channel
from kvrelay_worker.lending.terms import LentDevice, LoanError

NO_TLS = {"tls_name": None, "ca": None, "cert": None, "key": None}


def files_in(folder):
    return {name: f"{folder}/{file}" for name, file in (("ca", "ca.crt"), ("cert", "tls.crt"), ("key", "tls.key"))}


@pytest.fixture(scope="module")
def dial(module_lend, credentials):
    """One that the lender accepts."""
    host, port = split_address(module_lend(**credentials).address)
    return Dial(
        host=host,
        port=port,
        timeout_s=30,
        worker_id="first",
        engine_version=library.VERSION,
        token=Path(credentials["cluster_token_file"]).read_text().strip(),
        tls_name=host,
        allows_plain=False,
        **files_in(credentials["tls_dir"]),
    )


def refusal(dial, **changes):
    with pytest.raises(LoanError) as caught:
        borrow(dataclasses.replace(dial, **changes))
    return caught.value.state, caught.value.detail


@pytest.mark.parametrize(
    "changes, detail",
    [
        ({"token": None}, "the cluster token is missing or wrong"),
        ({"token": "another"}, "the cluster token is missing or wrong"),
        (NO_TLS, "it has TLS, and this worker has none"),
        ({**NO_TLS, "allows_plain": True}, "it has TLS, and this worker has none"),
        ({"cert": None, "key": None}, "it needs a node's certificate"),
        ({"tls_name": "elsewhere"}, "its certificate is not accepted"),
        (
            {"engine_version": "llama-cpp-python 0.1"},
            f"it has {library.VERSION}, and this worker has llama-cpp-python 0.1",
        ),
    ],
)
def test_a_refusal_names_its_cause(dial, changes, detail):
    state, said = refusal(dial, **changes)
    assert (state, said[: len(detail)]) == ("refused", detail)


def test_certificates_of_another_authority_are_refused_on_either_side(dial, tmp_path):
    foreign = files_in(make_certs(tmp_path, "node") / "node")
    state, detail = refusal(dial, ca=foreign["ca"])
    assert (state, "its certificate is not accepted" in detail) == ("refused", True)
    state, detail = refusal(dial, cert=foreign["cert"], key=foreign["key"])
    assert (state, "certificates of one authority" in detail) == ("refused", True)


def test_a_refused_certificate_is_named_when_the_lender_hangs_up_before_the_greeting(dial, tmp_path, monkeypatch):
    def send_late(channel, **fields):
        poller = select.poll()
        poller.register(channel.socket, select.POLLRDHUP)
        assert poller.poll(30_000)
        send(channel, **fields)

    foreign, send = files_in(make_certs(tmp_path, "node") / "node"), Channel.send_message
    monkeypatch.setattr(Channel, "send_message", send_late)
    state, detail = refusal(dial, cert=foreign["cert"], key=foreign["key"])
    assert (state, "certificates of one authority" in detail) == ("refused", True)


def test_another_version_of_kvrelay_is_refused(dial, monkeypatch):
    monkeypatch.setattr(terms, "VERSION", terms.VERSION + 1)
    assert refusal(dial) == ("refused", "it runs another version of kvrelay than this worker: install the same on both")


def test_a_lender_has_one_worker_and_is_free_once_that_falls_silent(dial):
    def try_to_borrow():
        try:
            return borrow(dial)
        except LoanError:
            return None

    grant = borrow(dataclasses.replace(dial, timeout_s=1))
    assert grant.devices == [LentDevice("CPU", is_cpu=True, shares_ram=True)]
    assert refusal(dial) == ("taken", "it is taken by the worker first at 127.0.0.1")
    later = wait_until(try_to_borrow, "the end of the silent worker's loan")
    assert commands.count_devices(later.server) == 1
    for channel in (grant.server, grant.pulses, later.server, later.pulses):
        channel.close()


def test_a_plain_server_of_another_version_is_refused(dial):
    def serve(listener):
        listener.accept()[0].close()  # as llama.cpp does at anything but its HELLO
        client = Channel(listener.accept()[0])
        client.read(commands.HEADER.size + 24)
        commands.send_reply(client, bytes([10, 0, 1]).ljust(len(commands.HELLO_REPLY), b"\0"))
        client.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        said = refusal(dial, port=listener.getsockname()[1], allows_plain=True, **NO_TLS)
    assert said == ("refused", "it has version 10.0.1 of llama.cpp's RPC protocol, and this worker 10.0.2")


def test_a_build_without_the_back_end_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(library, "has_backend", lambda name: False)
    with pytest.raises(ModelError, match=r"no RPC back end: run `make engine`.*-DGGML_RPC=ON"):
        remote.require()


WORKER = ["worker", "--model", "none.gguf"]


@pytest.mark.parametrize(
    "line, message",
    [
        (["lend", "--listen", "0.0.0.0:0"], "anyone who reaches 0.0.0.0:0 could use it"),
        ([*WORKER, "--rpc", "192.0.2.1:50052"], "would go to 192.0.2.1:50052 with no credentials"),
        ([*WORKER, "--rpc", "0.0.0.0:50052"], "is not an address that can be called"),
        ([*WORKER, "--rpc", "localhost"], "is not host:port"),
        ([*WORKER, "--rpc", "localhost:1", "-sm", "tensor"], "--split-mode tensor cannot go with --rpc"),
        ([*WORKER, "--rpc", "localhost:1", "--device", "CUDA0"], "--device leaves the lenders unused"),
    ],
)
def test_settings_that_are_unsafe_or_useless_are_refused_before_any_connection(line, message):
    status, output = invoke(*line)
    assert (status != 0, message in output) == (True, True), output


def test_a_device_that_the_lender_lacks_is_named():
    with pytest.raises(ModelError, match=r"--device CUDA9: this build has .*CPU"):
        remote.devices_to_lend(["CUDA9"])
