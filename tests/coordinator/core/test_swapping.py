"""The coordinators' decisions against the hosts' own, over minutes of simulated load."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.host import room
from kvrelay_cli.host.config import OnDemandConfig
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import Claim
from kvrelay_coordinator.core.placement.loading import Loader, Need

TICK_S, LOAD_S, TURN_S, SLOTS = 0.25, 2.0, 10.0, 2


class Host:
    """Its workers load in a fixed time, and drain as soon as they should."""

    def __init__(self, number, models):
        self.address, self.room = f"10.0.0.{number}:1", room.Room(OnDemandConfig(models_max=1, turn=TURN_S))
        self.room.models = {name: room.Model(name, version=1) for name in models}
        self.wants, self.loads, self.streams = {}, Counter(), Counter()

    def step(self, now_s):
        for name, model in self.room.models.items():
            wants = [each[name] for each in self.wants.values() if name in each]
            model.need = room.Need(max(want.need for want in wants)) if wants else None
            model.held_weights = frozenset(weights for want in wants for weights in want.held_weights)
        for tenant in list(self.room.tenants):
            tenant.busy, tenant.is_draining = self.streams[tenant.model.name] > 0, tenant.should_drain
            if tenant.stopping:
                assert not tenant.busy, "a stream was cut"
                self.room.ended(tenant, now_s, trouble=room.Trouble.ACCIDENT, reason="", exit_code=0)
            elif tenant.ready_s is None and now_s - tenant.started_s >= LOAD_S:
                self.room.loaded(tenant, tenant.model.name, now_s)
                self.loads[tenant.model.name] += 1
        self.room.step(now_s)

    def report(self, now_s):
        report = hpb.AttendResponse(id=self.address, models_max=1, free_room=1 - len(self.room.tenants))
        for port, (name, model) in enumerate(self.room.models.items(), 2):
            told = report.models.add(
                name=name, status="unloaded", queued=model.queued_s is not None, load_s=model.load_s
            )
            for tenant in self.room.tenants_of(model):
                if tenant.ready_s is not None:
                    told.workers.add(port=port, retiring=bool(tenant.leaving))
                if not tenant.leaving:
                    told.status, told.idle_s = "loading" if tenant.ready_s is None else "loaded", now_s - tenant.used_s
        return report


@dataclass
class Client:
    """Asks again as soon as it has its answer."""

    model: str
    since_s: float
    until_s: float = 0.0
    place: tuple = ()
    waits_s: list = field(default_factory=list)


class Coordinator:
    def __init__(self, hosts, clients, rng):
        self.hosts, self.clients, self._rng = {HostView(host.address): host for host in hosts}, clients, rng
        self.directory = Directory([])
        self.loader = Loader(list(self.hosts), self.directory)

    def _listen(self, now_s):
        for view, host in self.hosts.items():
            view.update(host.report(now_s))
            for model in view.models.values():
                address = view.address_of(hpb.HostedWorker(port=2 + list(view.models).index(model.name)))
                found = self.directory.find([address])
                if model.workers:
                    worker = found[0] if found else self.directory.add(address)
                    status = pb.WorkerStatus(state="ready", model=model.name, fingerprint={"weights": model.name})
                    worker.update(wpb.WatchResponse(status=status))
                    worker.retiring, worker.host = model.workers[0].retiring, host
                elif found:
                    self.directory.hide(found[0])

    def step(self, now_s):
        self._listen(now_s)
        needs = {}
        for client in (client for client in self.clients if client.since_s <= now_s):
            if client.place and now_s >= client.until_s:
                worker, claim = client.place
                worker.claims.remove(claim)
                worker.host.streams[client.model] -= 1
                client.place, client.since_s = (), now_s
            free = [
                w
                for w in self.directory.views
                if w.model == client.model and w.is_open and w.host.streams[w.model] < SLOTS
            ]
            if not client.place and free:
                worker = min(free, key=lambda each: each.host.streams[each.model])
                client.place, client.until_s = (worker, Claim(1, True)), now_s + self._rng.uniform(0.5, 3)
                worker.claims.add(client.place[1])
                worker.host.streams[client.model] += 1
                client.waits_s.append(now_s - client.since_s)
            need = needs.setdefault(client.model, Need())
            need.n_waiting += not client.place
            need.weights |= {client.model} if client.place else set()
        for view, wants in self.loader.decide(needs, now_s).items():
            self.hosts[view].wants[self] = wants


def simulate(seed, n_hosts, models, duration_s=90, start_s=None):
    """`models` has a letter for each client. Returns the loads of each model, and the clients."""
    rng = random.Random(seed)
    hosts = [Host(number, sorted(set(models))) for number in range(n_hosts)]
    clients = [Client(model, (start_s or {}).get(model, 0) + rng.choice([0, 0, TICK_S, 3])) for model in models]
    rng.shuffle(clients)
    coordinators = [Coordinator(rng.sample(hosts, n_hosts), clients[number::2], rng) for number in range(2)]
    for tick in range(int(duration_s / TICK_S)):
        for each in (*coordinators, *hosts):
            each.step(tick * TICK_S)
    assert all(duration_s - client.since_s < 4 * TURN_S for client in clients), "a client starves"
    return sum((host.loads for host in hosts), Counter()), clients


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("n_hosts", "models"), [(3, "aa"), (2, "aabb"), (3, "aabbcc"), (4, "aabbc")])
def test_models_that_fit_are_each_loaded_once(seed, n_hosts, models):
    loads, _ = simulate(seed, n_hosts, models, duration_s=30)
    assert loads == dict.fromkeys(models, 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n_hosts", "models"), [(1, "aabb"), (2, "aabbcc")])
def test_more_busy_models_than_hosts_take_turns(seed, n_hosts, models):
    loads, clients = simulate(seed, n_hosts, models)
    assert min(loads.values()) >= 2
    assert loads.total() <= n_hosts * (1 + 90 / (TURN_S + LOAD_S))
    assert max(wait_s for client in clients for wait_s in client.waits_s) < 3 * TURN_S


@pytest.mark.parametrize("seed", range(4))
def test_a_replica_makes_way_for_another_model_and_does_not_come_back(seed):
    loads, _ = simulate(seed, 2, "aaaabb", start_s={"b": 20}, duration_s=55)
    assert loads == {"a": 2, "b": 1}
