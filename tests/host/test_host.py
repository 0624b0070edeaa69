"""A real host and its workers, called as a coordinator calls them."""

import os
import shutil
import socket

import grpc
import psutil
import pytest

import kvrelay
from commandline import invoke, make_certs
from hosting import Attendant, HostNode, put
from kvrelay.v1 import host_pb2 as hpb
from kvrelay_chaos.rig import wait_until
from kvrelay_common.network import split_address


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as raised:
        call(request)
    return raised.value.code(), raised.value.details()


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    shutil.copyfile(tiny(), folder / "a.gguf")
    (folder / "cut.gguf").write_bytes(tiny().read_bytes()[:-1000])
    return folder


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    certs = make_certs(tmp_path_factory.mktemp("certs"), "127.0.0.1")
    return {"tls_dir": certs / "127.0.0.1", "cluster_token": "sesame"}


@pytest.fixture(scope="module")
def host(tmp_path_factory, models, credentials):
    with HostNode(tmp_path_factory.mktemp("host"), models, models_max=2, ctx=512, threads=1, **credentials) as host:
        yield host
        assert "Traceback" not in host.log(), host.log()


@pytest.fixture
def attendant(host, credentials):
    with Attendant(host.address, **credentials) as attendant:
        yield attendant


def test_two_coordinators_get_one_worker_under_the_hosts_credentials(host, attendant, credentials):
    with Attendant(host.address, **credentials) as other:
        attendant.want("a")
        other.want("a", "unknown")
        (worker,) = attendant.until_loaded("a").workers
        assert other.until_loaded("a").workers == [worker]
    assert (host.loads("a"), attendant.reports[-1].free_room, worker.id) == (1, 1, "host/a")
    assert attendant.models["a"].progress == 1
    for address in (host.address, f"127.0.0.1:{worker.port}"):
        with kvrelay.Client(address, **credentials) as client:
            client.undrain("")
        with (
            kvrelay.Client(address, tls_dir=credentials["tls_dir"]) as client,
            pytest.raises(kvrelay.AuthenticationError),
        ):
            client.undrain("")
    assert not any("sesame" in " ".join(process.cmdline()) for process in host.descendants())


def test_a_failed_load_gives_its_reason_and_is_tried_again_only_for_cause(host, attendant, models, tiny):
    attendant.want("cut")
    failed = attendant.until("cut", lambda model: model.failure)
    assert "llama.cpp cannot load cut.gguf" in failed.failure and str(models) not in failed.failure
    assert (failed.status, failed.exit_code, failed.queued, host.loads("cut")) == ("unloaded", 1, False, 1)
    attendant.stub.LoadModel(hpb.LoadModelRequest(model="cut"))
    attendant.until("cut", lambda model: model.failure and host.log().count("cut failed to load") == 2)

    (models / "cut.toml").write_text("\nslots = 0")
    attendant.until("cut", lambda model: "cut.toml: slots" in model.failure)
    code, details = refusal(attendant.stub.LoadModel, hpb.LoadModelRequest(model="cut"))
    assert (code, details.startswith("cut.toml"), "line 2" in details) == (grpc.StatusCode.INVALID_ARGUMENT, True, True)
    assert host.loads("cut") == 2

    put(tiny(), models / "cut.gguf")
    (models / "cut.toml").unlink()
    assert attendant.until_loaded("cut").failure == ""
    (models / "cut.gguf").unlink()
    wait_until(lambda: "cut" not in attendant.models, "the model to be withdrawn")


def test_only_names_are_taken(attendant, models):
    for name in ("", "a.gguf", str(models / "a.gguf"), f"../{models.name}/a"):
        assert refusal(attendant.stub.LoadModel, hpb.LoadModelRequest(model=name))[0] == grpc.StatusCode.NOT_FOUND


def test_a_worker_is_not_given_up_for_a_broken_file(attendant, models, tiny, tmp_path):
    attendant.want("a")
    workers = attendant.until_loaded("a").workers
    os.link(models / "a.gguf", models / ".kept")
    (tmp_path / "broken").write_bytes(tiny().read_bytes()[:-1000])
    put(tmp_path / "broken", models / "a.gguf")
    model = attendant.until("a", lambda model: model.failure)
    assert (model.status, model.workers) == ("loaded", workers)
    (models / ".kept").replace(models / "a.gguf")
    assert attendant.until("a", lambda model: not model.failure).workers == workers


def test_loads_wait_while_the_certificates_file_is_bad(host, attendant, credentials):
    attendant.stub.UnloadModel(hpb.UnloadModelRequest(model="a"))
    attendant.until("a", lambda model: not model.workers)
    certificate = credentials["tls_dir"] / "tls.crt"
    good = certificate.read_bytes()
    certificate.write_text("broken")
    attendant.want("a")
    wait_until(lambda: "loading no model until" in host.log(), "the host to notice", 60)
    assert attendant.until("a", lambda model: model.queued).failure == ""
    certificate.write_bytes(good)
    attendant.until_loaded("a")


def test_a_crashed_worker_is_replaced_and_none_outlives_its_host(host, attendant):
    attendant.want("a")
    (first,) = attendant.until_loaded("a").workers
    attendant.want()
    host.listener_on(first.port).kill()
    (second,) = attendant.until("a", lambda model: model.workers and model.workers[0].port != first.port).workers
    processes = host.descendants()
    host.listener_on(second.port).suspend()
    host.kill()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)), "the host's processes to end")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("host", "give --models-dir"),
        ("host --models-dir {}/none", "does not exist"),
        ("host --models-dir {} --alias x", "give `alias` in the TOML file"),
        ("up --models-dir {} -m a.gguf", "--model cannot go with --models-dir"),
        ("up --models-dir {} --decode 2", "each model has one worker"),
        ("up --models-max 2", "--models-max needs --models-dir"),
    ],
)
def test_flags_that_make_no_sense_are_refused(tmp_path, line, message):
    status, output = invoke(*line.format(tmp_path).split())
    assert status and message in output


def test_it_refuses_to_start_unprotected_or_without_its_workers_ports(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cases = {
            "anyone who reaches": {"listen": "0.0.0.0:0"},
            f"cannot listen on 127.0.0.1:{port}": {"worker_port": port},
        }
        for message, options in cases.items():
            with (
                HostNode(tmp_path, tmp_path, **options) as host,
                pytest.raises(kvrelay.ClusterStartError, match=message),
            ):
                split_address(host.address)
