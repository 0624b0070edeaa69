"""A cluster on several hosts, set up by the commands of docs/deploy.md, and then broken under load."""

import configparser
import json
import plistlib
import re
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from deploy.hosts import Network, manual
from deploy.load import load
from kvrelay_chaos.rig import wait_until
from tools import ROOT, program

# A service manager notes the file that it was asked to start. Every host's home is in the shared folder /home.
STAND_INS = """
sudo() { "$@"; }
scp() { cp "$1" "$2" "/home/${3/://}"; }
systemctl() { [ "$1 $2" = "enable --now" ] && echo "/etc/systemd/system/$3.service" > /started; }
launchctl() { [ "$1 $2" = "bootstrap system" ] && echo "$3" > /started; }
edit() { echo "$TYPED" >> "$1"; }
"""
MODEL = "/models/model.gguf"
CERTS = "/home/head/certs"
# Of three clients.
COORDINATORS = ("head:50051,head2:50051", "head2:50051,head:50051", "head:50051,head2:50051")


class Service:
    """Does what systemd or launchd would with the file that a host was told to start."""

    def __init__(self, host, port):
        self.host, self._port = host, port
        file = host.path(host.path("/started").read_text().strip())
        if file.suffix == ".plist":
            job = plistlib.loads(file.read_bytes())
            self._user, self._environment = job["UserName"], job["EnvironmentVariables"]
            self._start, self._stop, self._timeout_s = job["ProgramArguments"], None, job["ExitTimeOut"]
            host.output(["touch", job["StandardErrorPath"]], self._user)
        else:
            parser = configparser.ConfigParser(interpolation=None)
            parser.read_string(file.read_text().replace("\\\n", " "))
            unit = parser["Service"]
            self._user = unit["User"]
            self._environment = dict(pair.split("=") for pair in unit.get("Environment", "").split())
            self._start, self._stop = shlex.split(unit["ExecStart"]), shlex.split(unit.get("ExecStop", "").lstrip("-"))
            self._timeout_s = unit.getint("TimeoutStopSec", 90)
            if "StateDirectory" in unit:
                host.output(["install", "-d", "-o", self._user, f"/var/lib/{unit['StateDirectory']}"])

    def start(self):
        self.server = self.host.start(self._start, self._user, self._environment)

    def wait_ready(self):
        self.host.wait_for(["curl", "-fs", "--cacert", f"{CERTS}/ca.crt", f"https://localhost:{self._port}/ready"])

    def restart(self):
        if self._stop:
            assert "is empty" in self.host.output(self._stop, self._user, self._environment)
        self.server.stop(self._timeout_s)
        self.start()
        self.wait_ready()


def follow(host, heading, typed="", **settings):
    """`settings` replace the values of the block's variables, as its reader would."""
    block = manual(heading)
    for name, value in settings.items():
        block, count = re.subn(f"(?m)^{name}=.*", f"{name}={value}", block)
        assert count == 1
    environment = {"HOME": f"/home/{host.name}", "USER": "someone", "EDITOR": "edit", "TYPED": typed}
    script = f"cd {shlex.quote(str(ROOT))}\n{STAND_INS}{block}"
    return host.output(["bash", "-euo", "pipefail", "-c", script], environment=environment)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "home").mkdir(0o755)
    with Network(folder, {"/home": folder / "home"}) as network:
        network.homes = folder / "home"
        yield network


@pytest.fixture(scope="module")
def cluster(network, model):
    """head and gpu1 have systemd, and head2 and gpu2 have launchd."""
    hosts = {name: network.add(name) for name in ("head", "head2", "gpu1", "gpu2")}
    for name, host in hosts.items():
        (network.homes / name).mkdir()
        shutil.copyfile(model, host.folder("/models") / "model.gguf")
        host.folder("/etc/systemd/system")
        host.folder("/Library/LaunchDaemons")
        host.output(["useradd", "someone"])
    follow(hosts["head"], "2. Make certificates and secrets")
    follow(hosts["head"], "A second coordinator")
    follow(hosts["gpu1"], "3. Start the workers", MODEL=MODEL)
    follow(hosts["head"], "4. Start the coordinator")
    follow(hosts["gpu2"], "On a Mac", f'role = "decode"\nmodel = "{MODEL}"')
    follow(hosts["head2"], "On a Mac", 'workers = ["gpu1:50061", "gpu2:50061"]', SERVER="coordinator")
    for name, host in hosts.items():
        # These hosts share their cores, and left to itself the planner would hand few of such quick prompts off.
        file, line = ("worker", "threads = 1") if name.startswith("gpu") else ("coordinator", 'route = "remote"')
        with host.path(f"/etc/kvrelay/{file}.toml").open("a") as config:
            print(line, file=config)
    services = {name: Service(host, 9461 if name.startswith("gpu") else 8080) for name, host in hosts.items()}
    for service in services.values():
        service.start()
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


def test_the_quickstart_ends_in_an_answer_and_metrics(cluster):
    printed = follow(cluster["head"].host, "5. Try it")
    assert re.search(r"gpu1:50061 +192\.0\.2\.\d+:50061 +prefill +ready +model +CPU", printed), printed
    assert '"chat.completion"' in printed and "\nkvrelay_" in printed


def test_a_stranger_on_the_network_is_refused(cluster, laptop):
    for url in ("https://head:8080/v1/models", "https://head2:8080/v1/models", "https://gpu2:9461/metrics"):
        assert "401" in laptop.run(["curl", "-fsS", "--cacert", f"{CERTS}/ca.crt", url]).stderr
    # Even with the token, it lacks a certificate.
    drain = ["kvrelay", "drain", "gpu1:50061", "--tls-ca", f"{CERTS}/ca.crt"]
    assert "no worker answers" in laptop.run([*drain, "--cluster-token-file", f"{CERTS}/cluster.token"]).stderr
    assert "Permission denied" in cluster["gpu1"].host.run(["cat", "/etc/kvrelay/tls.key"], "someone").stderr


def wait_idle(laptop):
    def is_idle(address):
        flags = ["--grpc", address, "--tls-ca", f"{CERTS}/ca.crt", "--api-key-file", f"{CERTS}/api.key"]
        status = json.loads(laptop.output(["kvrelay", "status", "--json", *flags]))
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


def test_systemd_accepts_the_units(network):
    program("systemd-analyze")
    units = sorted(ROOT.glob("deploy/hosts/*.service"))
    host = network.add("checker")  # where the units' program exists
    host.folder("/run")
    host.folder("/tmp")
    done = host.run(["systemd-analyze", "verify", "--man=no", *units])
    assert len(units) == 2 and (done.returncode, done.stderr) == (0, "")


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
