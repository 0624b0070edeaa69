"""compose.yaml as Compose reads it, with each container played by a host."""

import json
import shutil
import stat
import tomllib
from pathlib import Path

import pytest

from deploy.containers import ENTRYPOINT, ENVIRONMENT, UID, USER, shell
from deploy.hosts import Network, manual
from deploy.load import load
from kvrelay_chaos.rig import wait_until
from tools import ROOT, program


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the file, and the secrets that the manual makes."""
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(ROOT / "compose.yaml", folder)
    # Of Docker's commands only the one that makes certificates is run, without a container.
    docker = 'docker() { [ "$1" != run ] || kvrelay certs --out certs "${@: -1}"; }; curl() { :; }\n'
    shell(docker + manual("Compose"), folder)
    return folder


def config(project, *flags, **variables):
    done = shell(f"{program('docker-compose')} {' '.join(flags)} config --format json", project, **variables)
    assert not done.stderr
    return json.loads(done.stdout)


def test_every_service_can_be_built_and_workers_can_be_scaled(project):
    assert set(config(project)["services"]) == {"coordinator", "prefill", "decode"}
    services = config(project, "--profile gpu", KVRELAY_DECODE_GPU="1", KVRELAY_MODELS="./gguf")["services"]
    built = {s["image"]: s["build"].get("args", {}).get("BACKEND") for s in services.values() if "build" in s}
    assert {port["host_ip"] for port in services.pop("coordinator")["ports"]} == {"127.0.0.1"}
    for name, service in services.items():
        assert not {"ports", "container_name", "hostname"} & service.keys()
        assert built[service["image"]] == ("cuda" if name.endswith("gpu") else None)
        assert [volume["source"] for volume in service["volumes"]] == [str(project / "gguf")]
        assert "api.key" not in [secret["source"] for secret in service["secrets"]]
    (device,) = services["decode-gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["device_ids"] == ["1"]


class Container:
    def __init__(self, network, name, file, model):
        self._service = service = file["services"][name]
        aliases = (service["networks"]["default"] or {}).get("aliases", [])
        self.host = network.add(f"{name}-1", name, *aliases)
        for secret in service["secrets"]:
            source = Path(file["secrets"][secret["source"]]["file"])
            target = Path("/run/secrets", secret.get("target", secret["source"]))
            self.host.write(target, source.read_text(), stat.S_IMODE(source.stat().st_mode))
        for folder in service["tmpfs"]:
            self.host.folder(folder, UID)
        for volume in service.get("volumes", []):
            shutil.copyfile(model, self.host.folder(volume["target"], UID) / "model.gguf")
        self._environment = ENVIRONMENT | {k: v for k, v in service["environment"].items() if v is not None}
        self.server = self.host.start([*ENTRYPOINT, *service["command"]], USER, self._environment)

    @property
    def health_check(self):
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        # As Docker sets it on a host with a proxy. Nothing listens there.
        return command, USER, self._environment | {"https_proxy": "http://127.0.0.1:1"}

    def execute(self, *command):
        return self.host.output(command, USER, self._environment)


def test_the_services_become_healthy_and_hand_off(project, tmp_path, model):
    file = config(project, "--profile gpu", KVRELAY_MODEL="/models/model.gguf", KVRELAY_ROUTE="remote")
    with Network(tmp_path) as network:
        containers = {name: Container(network, name, file, model) for name in file["services"]}
        for container in containers.values():
            container.host.wait_for(*container.health_check)
        coordinator = containers.pop("coordinator")

        def all_joined():
            workers = json.loads(coordinator.execute("kvrelay", "status", "--json"))["workers"]
            return {w["id"] for w in workers if w["healthy"]} == {f"{name}-1:50061" for name in containers}

        wait_until(all_joined, "two workers behind each name")
        with load(coordinator.host, "/run/secrets", model, "localhost:50051") as clients:
            clients.wait_for_handoffs()
        for name, container in containers.items():
            assert ("a GPU was asked for" in container.server.log()) == name.endswith("gpu")

        containers["decode"].execute("kvrelay", "drain", "localhost:50061")
        assert "503" in containers["decode"].host.run(*containers["decode"].health_check).stderr
        for container in (containers["decode"], coordinator):
            container.server.stop(20)


def test_a_build_sees_the_wheels_sources_and_nothing_else():
    first, *rules = (line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#"))
    allowed = [rule[1:] for rule in rules if rule.startswith("!")]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    sources = [*settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], settings["project"]["readme"]]
    assert first == "*"
    assert [source for source in sources if not any(map(Path(source).is_relative_to, allowed))] == []
