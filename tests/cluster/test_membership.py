"""Workers that come and go by DNS or etcd, links that do not work, and drains."""

import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

import kvrelay
import tools
from commandline import invoke, make_certs
from kvrelay._credentials import Credentials
from kvrelay_chaos.rig import wait_until
from kvrelay_coordinator.core.cluster.workers import Claim
from kvrelay_coordinator.fleet.fleet import Fleet
from support import CHECKED, TOLERANCE, Pair, drift, fresh_prompt, read_tokens, reasons

# Stands in for the system's resolver in the processes that a test starts.
RESOLVER = """
import json, pathlib, socket
real = socket.getaddrinfo
def getaddrinfo(host, *args, **kwargs):
    if not str(host).endswith(".localhost"):
        return real(host, *args, **kwargs)
    found = json.loads(pathlib.Path(__file__).with_name("zone").read_text())[host]
    if isinstance(found, int):
        raise socket.gaierror(found, "no answer")
    return [entry for ip in found for entry in real(ip, *args, **kwargs)]
socket.getaddrinfo = getaddrinfo
"""


@pytest.fixture
def set_zone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def write(**names):
        (tmp_path / "draft").write_text(json.dumps({f"{name}.localhost": ips for name, ips in names.items()}))
        (tmp_path / "draft").replace(tmp_path / "zone")

    return write


def wait_for_workers(coordinator, *nodes):
    wanted = sorted((node.name, "ready") for node in nodes)
    return coordinator.wait_for(lambda status: sorted((w.id, w.state) for w in status.workers) == wanted, str(wanted))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_a_name_stands_for_its_addresses_as_they_change(rig, tiny, set_zone, tmp_path):
    # The certificate has the name, and neither of the addresses behind it.
    tls = {"tls_dir": str(make_certs(tmp_path / "certs", "pool.localhost") / "pool.localhost")}
    port = free_port()
    prefill, first, second = (
        rig.worker(tiny(), role, listen=f"127.0.0.{host}:{port}", **tls)
        for role, host in [("prefill", 2), ("decode", 3), ("decode", 4)]
    )
    set_zone(pool=socket.EAI_NONAME)
    coordinator = rig.coordinator([f"pool.localhost:{port}"], route="remote", operator_grpc="127.0.0.1:0", **tls)
    status = coordinator.wait_for(lambda status: status.workers, "the name")
    assert [(w.address, w.state) for w in status.workers] == [(f"pool.localhost:{port}", "unreachable")]

    set_zone(pool=["127.0.0.2", "127.0.0.3", "::1"])  # nothing listens on IPv6
    wait_for_workers(coordinator, prefill, first)
    pair, prompt = Pair(tiny(), prefill, first, coordinator), fresh_prompt(300)
    first.faults.hold("slow", 0.05)
    with pair.client.stream(prompt, **{**CHECKED, "max_tokens": 600, "logprobs": 4}) as stream:
        read_tokens(stream, 1)
        set_zone(pool=["127.0.0.2", "127.0.0.4"])
        coordinator.wait_for(lambda s: [w.state for w in s.workers] == ["ready", "draining", "ready"], "the change")
        trace = pair.checked(fresh_prompt(300)).trace
        assert (trace.route, trace.decode_worker, trace.decode_evaluated) == ("remote", second.name, 0)
        first.faults.heal()
        answer = stream.result()
    assert (answer.trace.route, answer.trace.decode_worker, reasons(answer)) == ("remote", first.name, [])
    assert drift(tiny(), prompt, answer) < TOLERANCE

    # The same worker at a new address serves at once, although its old address is still in use.
    second.faults.hold("slow", 0.02)
    wait_for_workers(coordinator, prefill, second)
    with pair.client.stream(fresh_prompt(10), ignore_eos=True) as stream:
        read_tokens(stream, 1)
        set_zone(pool=["::ffff:127.0.0.2", "::ffff:127.0.0.4"])
        coordinator.wait_for(lambda s: [w.state for w in s.workers] == ["draining", "ready", "ready"], "the move")
        assert pair.checked(fresh_prompt(300), max_tokens=2).trace.route == "remote"

    set_zone(pool=socket.EAI_AGAIN)
    wait_until(lambda: coordinator.log().count("cannot resolve") == 2, "the resolver's failure")
    wait_for_workers(coordinator, prefill, second)

    # With no token, the operator's credential is a certificate, on the port that asks for one.
    with pytest.raises(kvrelay.PermissionDeniedError, match="--operator-grpc"):
        pair.client.drain(second.name)
    address = coordinator.options["operator_grpc"]
    anonymous = kvrelay.Client(address, tls_ca=tmp_path / "certs/ca.crt", connect_timeout=0)
    with anonymous, pytest.raises(kvrelay.UnavailableError):
        anonymous.drain(second.name)
    with kvrelay.Client(address, **tls) as operator:
        assert "key=operator" not in coordinator.log()  # the same certificate counts for nothing at the front
        operator.generate("Hi", max_tokens=1)
        wait_until(lambda: "key=operator" in coordinator.log(), "the operator's request to be logged")
        assert operator.drain(second.name) == 0


class Etcd:
    def __init__(self, folder, *flags, scheme="http"):
        self.data, self.url = folder / "etcd", f"{scheme}://127.0.0.1:{free_port()}"
        peer = f"http://127.0.0.1:{free_port()}"
        self._command = [tools.program("etcd"), f"--data-dir={self.data}", "--heartbeat-interval=10", *flags]
        self._command += ["--election-timeout=100", f"--initial-cluster=default={peer}"]
        self._command += [f"--{kind}-client-urls={self.url}" for kind in ("listen", "advertise")]
        self._command += [f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")]

    @contextmanager
    def running(self):
        with subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.kill()


def test_etcd_lists_workers_and_is_not_needed_to_serve(rig, tiny, tmp_path):
    etcd = Etcd(tmp_path)
    common = {"etcd": f"127.0.0.1:{free_port()},{etcd.url}", "cluster_token": "shared"}  # one member is down

    def worker(role, **more):
        return rig.worker(tiny(), role, listen="[::1]:0", **{"etcd_ttl": 2, **common, **more})

    with etcd.running():
        prefill, decode, brief = worker("prefill"), worker("decode"), worker("decode", etcd_ttl=3600)
        pair = Pair(tiny(), prefill, decode, rig.coordinator([], grpc="[::1]:0", route="remote", **common))
        wait_for_workers(pair.coordinator, prefill, decode, brief)
        assert brief.drain() == 0  # it gives up its lease
        wait_for_workers(pair.coordinator, prefill, decode)

    wait_until(lambda: "fails" in decode.log().rpartition("answers")[2], "the worker to miss etcd")
    trace = pair.checked(fresh_prompt(300)).trace
    assert (trace.route, trace.decode_evaluated) == ("remote", 0)
    late = rig.coordinator([], **common)
    assert late.client.status().workers == []

    shutil.rmtree(etcd.data)
    with etcd.running():
        wait_for_workers(late, prefill, decode)
        assert "has left" not in pair.coordinator.log().rpartition(f"{brief.name} has left")[2]
        prefill.kill()  # its lease runs out
        for coordinator in (pair.coordinator, late):
            wait_for_workers(coordinator, decode)


@pytest.mark.optin
def test_etcd_with_tls_and_with_a_password(rig, tiny, tmp_path):
    node = make_certs(tmp_path / "certs", "etcd") / "etcd"
    ca, cert, key = (str(node / name) for name in ("ca.crt", "tls.crt", "tls.key"))
    tls = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}", "--client-cert-auth"]
    with (etcd := Etcd(tmp_path / "tls", *tls, scheme="https")).running():
        flags = {"etcd": etcd.url, "etcd_ca": ca, "etcd_cert": cert, "etcd_key": key}
        worker = rig.worker(tiny(), "both", **flags)
        wait_for_workers(rig.coordinator([], **flags), worker)
        refused, apart = rig.coordinator([], etcd=etcd.url, etcd_ca=ca), rig.coordinator([], etcd_prefix="/b", **flags)
        wait_until(lambda: "fails" in refused.log() and "answers" in apart.log(), "both to try")
        assert refused.client.status().workers == apart.client.status().workers == []

    with (etcd := Etcd(tmp_path / "password")).running(), httpx.Client(base_url=etcd.url, trust_env=False) as admin:
        flags = {"etcd": etcd.url, "etcd_user": "root", "etcd_password": "hush-hush"}
        anonymous = rig.coordinator([], etcd=etcd.url)
        wait_until(lambda: "answers" in anonymous.log(), "etcd")
        anonymous.kill()
        for path, body in [
            ("user/add", {"name": "root", "password": "hush-hush"}),
            ("user/grant", {"user": "root", "role": "root"}),
            ("enable", {}),
        ]:
            admin.post(f"/v3/auth/{path}", json=body).raise_for_status()
        coordinator, refused = rig.coordinator([], **flags), rig.coordinator([], **flags | {"etcd_password": "hush"})
        wait_until(lambda: "answers" in coordinator.log(), "the first list")
        wait_for_workers(coordinator, rig.worker(tiny(), "both", **flags))
        wait_until(lambda: "authentication failed" in refused.log(), "the refusal")
        assert "hush" not in coordinator.log() + refused.log()


def test_status_names_each_link_that_does_not_work(rig, tiny):
    good, locked = rig.worker(tiny(), "prefill"), rig.worker(tiny(), "both", cluster_token="unknown-to-the-others")
    nowhere = rig.worker(tiny(), "decode", advertise=f"127.0.0.1:{free_port()}")
    astray = rig.worker(tiny(), "decode", advertise=good.address)
    again = good.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")
    coordinator = rig.coordinator([good, again, locked, nowhere, astray])

    def tried(status):
        refused = any("token" in link.detail for link in status.links)
        return refused and len(status.links) == 7 and all(link.state != "unknown" for link in status.links)

    status = coordinator.wait_for(tried, "every link to be tried")
    assert (status.requests, len(status.workers)) == (0, 4)  # two addresses of one worker count once
    causes = {good.name: "", nowhere.name: "refused", astray.name: "another worker, prefill-0", locked.address: "token"}
    for link in status.links:
        assert causes[link.receiver] in link.detail
        assert link.state == ("unreachable" if causes[link.receiver] else "reachable")
    assert f"WARNING coordinator: worker {locked.address} is unreachable: UNAUTHENTICATED" in coordinator.log()
    shown = invoke("status", "--grpc", coordinator.address)[1]
    assert f"unreachable link: prefill-0 -> decode-1 at {good.address}: the address leads to another" in shown

    astray.options["advertise"] = None
    astray.restart()
    coordinator.wait_for(lambda s: sum(link.state == "reachable" for link in s.links) == 4, "the mended link")


def test_drain_empties_a_worker_and_its_streams_go_on(rig, tiny):
    nodes = {node.name: node for node in (rig.worker(tiny(), "decode"), rig.worker(tiny(), "decode"))}
    # Under `auto`, the stream could leave before the drain, for the worker that has yet to find itself slow.
    pair = Pair(tiny(), *nodes.values(), rig.coordinator(route="local"))
    pair.coordinator.wait_ready()
    via = ["--grpc", pair.coordinator.address]

    def drain_mid_stream(*flags):
        pair.coordinator.wait_idle()
        for node in nodes.values():
            node.faults.hold("slow", 0.05)
        with pair.client.stream(prompt := fresh_prompt(50), **{**CHECKED, "max_tokens": 40}) as stream:
            read_tokens(stream, 1)
            status = pair.coordinator.wait_for(lambda status: any(w.slots_busy for w in status.workers), "its slot")
            (busy,) = [worker.id for worker in status.workers if worker.slots_busy]
            moved = json.loads(invoke("drain", busy, *via, "--json", *flags)[1])["moved"]
            answer = stream.result()
        assert (len(answer.tokens), drift(tiny(), prompt, answer) < TOLERANCE) == (40, True)
        return busy, moved, answer

    busy, moved, answer = drain_mid_stream()
    assert (moved, answer.trace.moves, reasons(answer), answer.trace.decode_worker != busy) == (1, 1, [], True)
    assert {worker.id: worker.state for worker in pair.coordinator.wait_idle().workers}[busy] == "draining"
    assert busy not in {pair.checked(fresh_prompt(50), max_tokens=2).trace.decode_worker for _ in range(4)}

    assert invoke("drain", nodes[busy].address, "--undo")[0] == 0  # with no coordinator
    pair.coordinator.wait_ready()
    busy, moved, answer = drain_mid_stream("--grace", 60)
    assert (moved, reasons(answer), answer.trace.decode_worker) == (0, [], busy)
    assert invoke("drain", "decode-7", *via) == (
        1,
        "Error: there is no worker 'decode-7': the workers are decode-0, decode-1\n",
    )


async def until(check):
    async with asyncio.timeout(30):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def test_a_worker_that_leaves_stays_while_in_use_and_then_leaves_nothing(monkeypatch):
    monkeypatch.setattr("kvrelay_coordinator.fleet.fleet._SWEEP_S", 0.005)

    async def churn(port):
        fleet, stays = Fleet(4, Credentials()), f"127.0.0.1:{port}"
        fleet.set_members("fixed", [stays])
        fleet.set_members("name", [stays, *(f"127.0.0.{host}:{port}" for host in range(2, 40))])
        kept, claimed, *others = fleet.views
        claimed.claims.add(Claim(1, decodes=True))
        for other in others:
            kept.link_to(other).failed(0)
        fleet.set_members("name", [])
        await until(lambda: len(fleet.views) == 2)
        assert list(fleet.connections) == [stays, claimed.address]
        claimed.claims.clear()
        await until(lambda: len(fleet._followers) == 1)
        assert (fleet.views, list(fleet.connections), kept.link_backoffs) == ([kept], [stays], {})

        # A model stays listed until another worker has it, so that its requests wait for that one.
        old, new, spare = (f"127.0.0.{host}:{port}" for host in (2, 3, 4))
        fleet.set_members("name", [old, spare])
        kept.model, fleet.connections[old].view.model = "small", "large"
        fleet.set_members("name", [new])
        await until(lambda: spare not in fleet.connections)
        assert old in fleet.connections
        fleet.connections[new].view.model = "large"
        await until(lambda: old not in fleet.connections)
        await fleet.close()

    with socket.socket() as closed:  # bound, so that no other program has the port, and refusing
        closed.bind(("0.0.0.0", 0))
        asyncio.run(churn(closed.getsockname()[1]))
