"""A cluster on several hosts, set up by the commands of docs/deploy.md, and then changed and broken under load."""

import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from deploy.hosts import Network
from deploy.load import load
from deploy.services import Service, commands_for, follow, furnish, shell
from kvrelay_chaos.rig import wait_until
from tools import ROOT, program

# What a client has been given.
CERTS = "/home/certs"
# Of three clients.
COORDINATORS = ("head:50051,head2:50051", "head2:50051,head:50051", "head:50051,head2:50051")
# These hosts share their cores, and left to itself the planner would hand few of such quick prompts off.
WORKER, COORDINATOR, ON_A_MAC = "--threads 1", "--route remote", " --manager launchd"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "home").mkdir(0o755)
    with Network(folder, {"/home": folder / "home"}) as network:
        network.homes = folder / "home"
        yield network


def new_machine(network, name, model):
    furnish(host := network.add(name))
    shutil.copyfile(model, host.folder("/models") / "model.gguf")
    return host


@pytest.fixture(scope="module")
def cluster(network, model):
    """head and gpu1 have systemd, and head2 and gpu2 have launchd."""
    hosts = {name: new_machine(network, name, model) for name in ("head", "head2", "gpu1", "gpu2")}
    follow(hosts["head"], "Set up", more=COORDINATOR)
    follow(hosts["gpu1"], "Set up", more=WORKER)
    follow(hosts["gpu2"], "Set up", more=WORKER + ON_A_MAC)
    hosts["head"].output(*shell(hosts["head"], commands_for("head, afterwards", "Set up")))
    assert not list(network.homes.glob("*/*"))
    follow(hosts["head"], "A second coordinator")
    follow(hosts["head2"], "A second coordinator", more=COORDINATOR + ON_A_MAC)
    shutil.copytree(hosts["head"].path("/etc/kvrelay"), network.homes / "certs")
    services = {name: Service(host) for name, host in hosts.items()}
    for service in services.values():
        service.wait_ready()
    for name in ("head", "head2"):
        wait_until(lambda name=name: services[name].server.log().count(" is ready") == 2, "both workers")
    yield services
    for service in services.values():
        assert service.server.process.uids().effective != 0
        assert "Traceback" not in service.server.log(), service.server.log()


@pytest.fixture(scope="module")
def laptop(network):
    return network.add("laptop")


def test_a_host_takes_at_most_three_commands():
    on_head = commands_for("head", "Set up") + commands_for("head, afterwards", "Set up")
    for lines in (on_head, commands_for("gpu1", "Set up"), commands_for("gpu2", "Set up")):
        assert len(re.findall(r"[\n;&|]", lines)) <= 3


def test_the_quickstart_ends_in_an_answer_and_metrics(cluster):
    printed = follow(cluster["head"].host, "Try it")
    assert re.search(r"gpu1:50061 +192\.0\.2\.\d+:50061 +prefill +ready +model +CPU", printed), printed
    assert '"chat.completion"' in printed and "\nkvrelay_" in printed


def test_each_secret_is_only_where_it_is_needed(cluster, network):
    def readable(name, user):
        script = "for file in /etc/kvrelay/* /etc/kvrelay/*/*; do test -f $file -a -r $file && basename $file; done"
        return set(cluster[name].host.run(["sh", "-c", script], user).stdout.split())

    public = {"ca.crt", "tls.crt"}
    a_nodes = {*public, "tls.key", "cluster.token", "spare.tokens", "metrics.key"}
    assert readable("head", "someone") == readable("gpu1", "someone") == public
    assert readable("head", "kvrelay") == {*a_nodes, "api.key", "coordinator.toml"}
    assert readable("gpu1", "kvrelay") == readable("gpu1", "0:0") == {*a_nodes, "worker.toml"}
    left = (network.homes / "head/head2.invitation").stat()
    assert (left.st_mode & 0o777, left.st_uid) == (0o600, int(cluster["head"].host.output(["id", "-u", "someone"])))


def test_a_model_that_the_service_cannot_reach_is_refused(cluster):
    host = cluster["gpu1"].host
    host.write("/srv/private.gguf", "", 0o600)
    refused = host.run(*shell(host, "sudo kvrelay setup worker --model /srv/private.gguf"))
    assert "kvrelay, cannot read /srv/private.gguf" in refused.stderr
    assert "private" not in host.path("/etc/kvrelay/worker.toml").read_text()


def test_a_service_reloads_and_says_when_it_cannot(cluster):
    for service in (cluster["head"], cluster["gpu1"]):
        assert service.reload().returncode == 0
        wait_until(lambda service=service: "reloaded after SIGHUP" in service.server.log(), "the reload")
    keys = cluster["head"].host.path("/etc/kvrelay/api.key")
    good = keys.read_text()
    keys.write_text(good + "two words\n")
    refused = cluster["head"].reload()
    keys.write_text(good)
    assert (refused.returncode, "/etc/kvrelay/api.key, line 2: " in refused.stderr) == (1, True), refused.stderr


def test_a_stranger_on_the_network_is_refused(cluster, laptop):
    for url in ("https://head:8080/v1/models", "https://head2:8080/v1/models", "https://gpu2:9461/metrics"):
        assert "401" in laptop.run(["curl", "-fsS", "--cacert", f"{CERTS}/ca.crt", url]).stderr
    # Even with the token, it lacks a certificate.
    drain = ["kvrelay", "drain", "gpu1:50061", "--tls-ca", f"{CERTS}/ca.crt"]
    assert "no worker answers" in laptop.run([*drain, "--cluster-token-file", f"{CERTS}/cluster.token"]).stderr


def as_client(command, address="head:50051"):
    return ["kvrelay", *command, "--grpc", address, "--tls-ca", f"{CERTS}/ca.crt", "--api-key-file", f"{CERTS}/api.key"]


def wait_idle(laptop):
    def is_idle(address):
        status = json.loads(laptop.output(as_client(["status", "--json"], address)))
        return [(w["healthy"], w["slots_busy"], w["cells_used"]) for w in status["workers"]] == [(True, 0, 0)] * 2

    wait_until(lambda: is_idle("head:50051") and is_idle("head2:50051"), "two workers that hold nothing")


def test_no_request_fails_in_a_partition(network, cluster, laptop, model):
    def cut_off_a_coordinator_and_a_worker():
        with network.partition(cluster["head"].host, cluster["gpu2"].host):
            clients.wait_for_all("answers from one side", lambda _, answer: answer.trace.decode_worker == "gpu1:50061")

    with load(laptop, CERTS, model, *COORDINATORS) as clients:
        clients.interrupt(cut_off_a_coordinator_and_a_worker)
        clients.wait_for_handoffs()
    assert "gpu2:50061 is unreachable: it was silent" in cluster["head2"].server.log()
    assert "gpu1:50061 is unreachable: it was silent" in cluster["head"].server.log()
    wait_idle(laptop)


def test_no_request_fails_in_a_rolling_restart(cluster, laptop, model):
    with load(laptop, CERTS, model, *COORDINATORS) as clients:
        # An HTTP answer cannot change its coordinator, so this client leaves its own before that stops.
        with load(laptop, CERTS, model, "https://head2:8080") as http_client:
            http_client.wait_for_all("answers over HTTP")
            clients.interrupt(cluster["gpu2"].restart)
            cluster["gpu1"].restart()
            cluster["head"].restart()
        cluster["head2"].restart()
        clients.wait_for_handoffs()
    wait_idle(laptop)


def test_a_fourth_host_joins_with_no_restart(network, cluster, laptop, model):
    head, gpu3 = cluster["head"], new_machine(network, "gpu3", model)
    gpu3.path("/models/model.gguf").rename(gpu3.path("/models/second.gguf"))
    process = head.server.process
    follow(head.host, "A fourth machine")
    follow(gpu3, "A fourth machine", more=WORKER)
    service = Service(gpu3)
    wait_until(lambda: "gpu3" in head.server.log().partition("added=gpu3:50061")[2], "the host to join", 60)
    laptop.wait_for(as_client(["generate", "Hi", "--model", "second", "--max-tokens", "2"]))
    assert head.server.process == process and "serving second" in service.server.log()

    on_head = ["kvrelay", "status", "--tls-dir", "/etc/kvrelay", "--grpc", "gpu3:50061"]
    assert "gpu3:50061 is a host's port" in head.host.run(on_head).stderr
    assert service.reload().returncode == 0
    wait_until(lambda: service.server.log().count("reloaded after SIGHUP") == 2, "the host and its worker to reload")
    service.stop()


@pytest.mark.optin
def test_a_lender_joins_and_a_worker_is_set_up_again_to_borrow_it(network, cluster, laptop, model):
    gpu1, gpu4 = cluster["gpu1"], new_machine(network, "gpu4", model)
    follow(cluster["head"].host, "A lender")
    follow(gpu4, "A lender", more=WORKER)
    lender = Service(gpu4)
    assert "systemctl restart" in gpu1.host.output(*shell(gpu1.host, "sudo kvrelay setup worker --rpc gpu4:50052"))
    wait_until(lambda: "need a restart: rpc" in gpu1.server.log(), "the worker to notice")
    gpu1.restart()
    wait_until(lambda: "gpu4:50052" in laptop.output(as_client(["status"])), "the lender in status")
    assert lender.reload().returncode == 0
    wait_until(lambda: "reloaded after SIGHUP" in lender.server.log(), "the lender to reload")


def test_systemd_accepts_the_units(network):
    program("systemd-analyze")
    host = network.add("checker")  # where the units' program exists
    host.folder("/run")
    host.folder("/tmp")
    units = [line for line in host.output(["kvrelay", "export", "/tmp"]).split() if line.endswith(".service")]
    done = host.run(["systemd-analyze", "verify", "--man=no", *units])
    assert len(units) == 4 and (done.returncode, done.stderr) == (0, "")


def test_hosts_end_with_a_test_that_is_killed(network, tmp_path):
    script = (
        "import pathlib, sys; from deploy.hosts import Network\n"
        "with Network(pathlib.Path(sys.argv[1])) as network:\n"
        "    network.add('host').start(['sleep', '600'], '0:0', {}); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests", **pipes) as test:
        assert test.stdout.readline()
        started = psutil.Process(test.pid).children(recursive=True)
        test.kill()
    assert len(started) >= 5

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, started)), "the hosts to end")
