"""The manifests: what a real API server says of them, and their pods, each played by a host."""

import base64
import json
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client import generate_latest

from cluster.test_membership import Etcd, free_port
from commandline import make_certs
from deploy.containers import ENTRYPOINT, ENVIRONMENT, USER, shell
from deploy.hosts import Network, manual
from deploy.load import load
from kvrelay._credentials import ssl_context
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_chaos.rig import wait_until
from kvrelay_common.security import Security
from kvrelay_coordinator.observe.metrics import Metrics
from tools import ROOT, program


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs commands in a folder in which the manual's have been run, against an API server on loopback."""
    folder, port, token = tmp_path_factory.mktemp("kubernetes"), free_port(), secrets.token_hex()
    etcd, tls, server = Etcd(folder), make_certs(folder / "own", "api") / "api", f"https://127.0.0.1:{port}"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (folder / "deploy").symlink_to(ROOT / "deploy")
    access = {
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority": str(tls / "ca.crt")}}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (folder / "access").write_text(json.dumps(access))
    flags = {
        "etcd-servers": etcd.url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": tls / "tls.crt",
        "tls-private-key-file": tls / "tls.key",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": server,
        "service-account-key-file": tls / "tls.crt",
        "service-account-signing-key-file": tls / "tls.key",
        "service-cluster-ip-range": "192.0.2.0/24",
    }
    command = [program("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
    function = f'kubectl() {{ {program("kubectl")} --kubeconfig access --warnings-as-errors "$@"; }}\n'
    client = httpx.Client(headers={"authorization": f"Bearer {token}"}, verify=ssl_context(tls / "ca.crt", None, None))

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        try:
            return client.get(f"{server}/readyz").is_success
        except httpx.TransportError:
            return False

    def run(script):
        return shell(function + script, folder).stdout

    with client, etcd.running(), (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            wait_until(is_ready, "the API server", 120)
            run(manual("Kubernetes").replace(" apply ", " apply --dry-run=server "))
            run("kubectl label namespace kvrelay pod-security.kubernetes.io/warn=restricted")
            yield run
        finally:
            process.kill()


DRY_RUN = "kubectl -n kvrelay apply --dry-run=server --validate=strict --output json"


def by_kind(objects, kind):
    return {item["metadata"]["name"]: item for item in objects if item["kind"] == kind}


def selects(selector, workload):
    labels = workload["spec"]["template"]["metadata"]["labels"]
    listed = all(labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", []))
    return listed and selector["matchLabels"].items() <= labels.items()


@pytest.fixture(scope="module")
def accepted(kubectl):
    """The objects of each variant, with the API server's defaults filled in."""
    return {name: json.loads(kubectl(f"{DRY_RUN} -k deploy/kubernetes/{name}"))["items"] for name in ("cpu", "gpu")}


@pytest.mark.parametrize("variant", ["cpu", "gpu"])
def test_the_api_server_accepts_the_manifests(accepted, variant):
    objects = accepted[variant]
    workers, coordinators = by_kind(objects, "StatefulSet"), by_kind(objects, "Deployment")
    assert (len(workers), len(coordinators)) == (2, 1)
    for name, workload in (workers | coordinators).items():
        budgets = by_kind(objects, "PodDisruptionBudget").values()
        assert sum(selects(budget["spec"]["selector"], workload) for budget in budgets) == 1
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        has_gpu = variant == "gpu" and name in workers
        assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == ("1" if has_gpu else None)
        assert container["image"].endswith("cuda") == has_gpu
        if name in workers:
            assert container["resources"]["limits"]["memory"] == container["resources"]["requests"]["memory"]
    assert {by_kind(objects, "Service")[name]["spec"]["clusterIP"] for name in workers} == {"None"}


def test_the_autoscaling_example_agrees_with_the_cluster_and_its_metrics(kubectl):
    objects = list(yaml.safe_load_all(kubectl("kubectl kustomize deploy/kubernetes/keda")))
    workers, scaled = (
        by_kind(objects, "StatefulSet"),
        [each["spec"] for each in by_kind(objects, "ScaledObject").values()],
    )
    assert {spec["scaleTargetRef"]["name"]: spec["minReplicaCount"] for spec in scaled} == dict.fromkeys(workers, 0)
    assert not any("replicas" in workload["spec"] for workload in workers.values())
    (alias,) = filter(None, (each["data"].get("KVRELAY_ALIAS") for each in by_kind(objects, "ConfigMap").values()))
    (coordinator,) = by_kind(objects, "Deployment")["kvrelay-coordinator"]["spec"]["template"]["spec"]["containers"]
    assert f"--expect-models={alias}" in coordinator["args"]
    metrics = Metrics(lambda: pb.GetStatusResponse(models=[pb.Model(name=alias)]), Security())
    exposed = generate_latest(metrics.registry).decode()
    queries = " ".join(trigger["metadata"]["query"] for spec in scaled for trigger in spec["triggers"])
    for series in set(re.findall(r"kvrelay_\w+[^}]*", queries)):
        assert f"\n{series}" in exposed


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("readinessProbe", "readyProbe", "unknown field"), ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity")],
)
def test_the_dry_run_refuses_a_mistake(kubectl, old, new, complaint):
    with pytest.raises(AssertionError, match=complaint):
        kubectl(f"kubectl kustomize deploy/kubernetes/cpu | sed 's/{old}/{new}/' | {DRY_RUN} -f -")


class Pod:
    """Does what a kubelet would for the first replica. `settings` overrule its variables."""

    def __init__(self, network, workload, objects, model, **settings):
        name, spec = f"{workload['metadata']['name']}-0", workload["spec"]["template"]["spec"]
        (self._container,), context = spec["containers"], spec["securityContext"]
        services = by_kind(objects, "Service").items()
        aliases = [alias for alias, s in services if selects({"matchLabels": s["spec"]["selector"]}, workload)]
        self.host, self._grace_s = network.add(name, *aliases), spec["terminationGracePeriodSeconds"]
        assert f"{context['runAsUser']}:{context['runAsGroup']}" == USER

        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        claims = [claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", [])]
        for mount in self._container["volumeMounts"]:
            folder = mount["mountPath"]
            if mount["name"] in claims:
                shutil.copyfile(model, self.host.folder(folder, context["runAsUser"]) / "model.gguf")
            elif secret := volumes[mount["name"]].get("secret"):
                for key, value in by_kind(objects, "Secret")[secret["secretName"]]["data"].items():
                    text = base64.b64decode(value).decode()
                    self.host.write(Path(folder, key), text, secret["defaultMode"], context["fsGroup"])
            else:
                self.host.folder(folder, context["runAsUser"])

        self._environment = dict(ENVIRONMENT)
        for source in self._container["envFrom"]:
            self._environment |= by_kind(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]
        fields = {"metadata.name": name, "requests.cpu": "1"}
        for variable in self._container.get("env", []):
            ((kind, source),) = variable["valueFrom"].items()
            if kind != "secretKeyRef" or not source["optional"]:
                self._environment[variable["name"]] = fields[source.get("fieldPath") or source["resource"]]
        self._environment |= settings
        self.server = self.host.start([*ENTRYPOINT, *self._container["args"]], USER, self._environment)

    def probe(self, kind):
        """A kubelet has no credentials, and checks no certificate."""
        get = self._container[f"{kind}Probe"]["httpGet"]
        port = {port["name"]: port["containerPort"] for port in self._container["ports"]}[get["port"]]
        return ["curl", "-fsS", "--insecure", f"{get['scheme'].lower()}://{self.host.address}:{port}{get['path']}"]

    def before_stop(self):
        self.host.output(self._container["lifecycle"]["preStop"]["exec"]["command"], USER, self._environment)

    def stop(self):
        self.server.stop(self._grace_s)


def test_the_pods_pass_their_probes_hand_off_and_drain(kubectl, accepted, tmp_path, model):
    objects = accepted["gpu"] + json.loads(kubectl("kubectl -n kvrelay get secrets --output json"))["items"]
    workloads = by_kind(objects, "Deployment") | by_kind(objects, "StatefulSet")
    settings = {"KVRELAY_MODEL": "/models/model.gguf", "KVRELAY_ROUTE": "remote"}
    with Network(tmp_path) as network:
        pods = {name: Pod(network, workload, objects, model, **settings) for name, workload in workloads.items()}
        client, decode = network.add("client"), pods["kvrelay-decode"]
        for pod in pods.values():
            for kind in ("startup", "liveness", "readiness"):
                client.wait_for(pod.probe(kind))
        for name in ("ca.crt", "api.key"):
            client.write(name, kubectl(f"cat certs/{name}"))
        with load(client, "/", model, "kvrelay:50051", "kvrelay:50051") as clients:
            clients.wait_for_handoffs()
            decode.before_stop()
            assert "503" in client.run(decode.probe("readiness")).stderr
            client.output(decode.probe("liveness"))
            decode.stop()
            clients.wait_for_all("the other worker", lambda _, answer: "prefill" in answer.trace.decode_worker)
        pods["kvrelay-prefill"].stop()
        client.output(pods["kvrelay-coordinator"].probe("readiness"))  # the Service keeps it, so that it can say why
        pods["kvrelay-coordinator"].stop()
    assert all(json.loads(line) for line in decode.server.log().splitlines())
