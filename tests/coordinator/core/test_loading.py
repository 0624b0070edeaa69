"""Which host is asked for which model."""

import random

import pytest

from kvrelay.v1 import host_pb2 as hpb
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.workers import Claim
from kvrelay_coordinator.core.placement.loading import BACKLOG_S, PATIENCE_S, Loader, Need

WAITING, SPARE, KEEP = hpb.Want.NEED_WAITING, hpb.Want.NEED_SPARE, hpb.Want.NEED_UNSPECIFIED


def loaded(idle_s=0.0, *, retiring=False, weights="w", **fields):
    worker = hpb.HostedWorker(id=weights, retiring=retiring)
    return {"status": "unloaded" if retiring else "loaded", "idle_s": idle_s, "workers": [worker], **fields}


class Cluster:
    """One coordinator's beliefs. Each host offers a, b and c, and is given as the fields of those that differ."""

    def __init__(self, *hosts, models_max=1):
        self.hosts, self.directory, self._models_max = [], Directory([]), models_max
        self.loader = Loader(self.hosts, self.directory)
        for number, models in enumerate(hosts):
            self.hosts.append(HostView(f"10.0.0.{number}:1", instance=str(number)))
            self.report(number, **models)

    def report(self, number, **models):
        host, report = self.hosts[number], hpb.AttendResponse(id=f"host-{number}", models_max=self._models_max)
        for view in self.workers_on(number):
            self.directory.hide(view)
        for port, name in enumerate("abc", 2):
            model = report.models.add(name=name, **{"status": "unloaded", **models.get(name, {})})
            for worker in model.workers:
                worker.port = port
                status = pb.WorkerStatus(state="ready", model=name, role=model.role or "both", slots=1)
                status.fingerprint["weights"] = worker.id
                view = self.directory.add(host.address_of(worker))
                view.update(wpb.WatchResponse(status=status))
                view.retiring = worker.retiring
        report.free_room = self._models_max - sum(bool(m.workers) or m.status == "loading" for m in report.models)
        host.update(report)

    def workers_on(self, number):
        return [view for view in self.directory.views if view.address.startswith(f"10.0.0.{number}:")]

    def wants(self, now_s=0.0, **needs):
        """By host number and model. A need is a Need, or its number of waiting jobs."""
        needs = {model: need if isinstance(need, Need) else Need(need) for model, need in needs.items()}
        decided = self.loader.decide(needs, now_s)
        return {(self.hosts.index(host), model): want for host in decided for model, want in decided[host].items()}

    def asked(self, now_s=0.0, **needs):
        return {place: want.need for place, want in self.wants(now_s, **needs).items() if want.need}


BUSY, EMPTY = {"b": loaded()}, {}


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"a": {"status": "loading"}}, EMPTY),
        ({"a": {"queued": True}, **BUSY}, EMPTY),
        (EMPTY, {"b": loaded(1000)}),
        ({"b": loaded(1000)}, {"c": loaded(10)}),
        ({"b": loaded(0.2)}, {"c": loaded()}),
        (BUSY, {"a": {"failure": "damaged"}}),
        (BUSY, {"a": {"withdrawn": True}}),
        (BUSY, {"a": {"role": "prefill"}}),
        (BUSY, {"c": loaded(), "b": {"queued": True}}),
        ({"a": {"load_s": 3}}, EMPTY),
    ],
)
def test_the_host_nearest_to_having_the_model_is_asked_and_no_other(better, worse):
    assert Cluster(better, worse).asked(a=1) == {(0, "a"): WAITING}
    assert Cluster(worse, better).asked(a=1) == {(1, "a"): WAITING}


def test_models_that_are_needed_together_go_to_different_hosts():
    assert sorted(host for host, _ in Cluster(EMPTY, EMPTY, EMPTY).asked(a=1, b=1, c=1)) == [0, 1, 2]


def test_a_replica_makes_way_before_a_models_only_worker():
    assert Cluster({"c": loaded()}, BUSY, BUSY).asked(a=1).keys() <= {(1, "a"), (2, "a")}


def test_a_host_that_is_slow_to_make_room_loses_the_model_to_one_that_has_some():
    cluster = Cluster({"a": {"queued": True}, **BUSY}, {"c": loaded()})
    assert cluster.asked(0, a=1) == cluster.asked(PATIENCE_S, a=1) == {(0, "a"): WAITING}
    cluster.report(1)
    assert cluster.asked(PATIENCE_S + 1, a=1) == {(1, "a"): WAITING}


@pytest.mark.parametrize("state", ["draining", "unreachable"])
def test_a_host_whose_worker_takes_no_work_is_passed_over(state):
    cluster = Cluster({"a": loaded()}, BUSY)
    cluster.workers_on(0)[0].state = state
    assert cluster.asked(a=1) == {(1, "a"): WAITING}


def test_only_a_load_on_a_live_host_stops_the_clock():
    cluster = Cluster({"a": {"status": "loading", "progress": 0.4}})
    cluster.asked(a=1)
    assert cluster.loader.loading == {"a": 0.4}
    cluster.hosts[0].lost("gone")
    assert (cluster.asked(a=1), cluster.loader.loading, cluster.loader.failures) == ({}, {}, {})


def test_a_model_has_failed_once_every_host_has_tried():
    failed = {"a": {"failure": "a.gguf is cut short"}}
    cluster = Cluster(failed, EMPTY)
    assert (cluster.asked(a=1), cluster.loader.failures) == ({(1, "a"): WAITING}, {})
    cluster.report(1, **failed)
    assert cluster.asked(a=1) == {}
    assert cluster.loader.failures == {"a": "a could not be loaded on host-0: a.gguf is cut short"}
    assert cluster.loader.nearest("a", cluster.hosts, 0) in cluster.hosts


@pytest.mark.parametrize(
    ("other", "load_s", "expected"),
    [(EMPTY, 0, True), ({"b": loaded(60)}, 0, True), (BUSY, 0, False), (EMPTY, 30, False)],
)
def test_a_lasting_backlog_gets_a_replica_where_there_is_room(other, load_s, expected):
    cluster = Cluster({"a": loaded(load_s=load_s)}, other)
    assert not any(cluster.asked(tenths / 10, a=3) for tenths in range(int(10 * BACKLOG_S)))
    assert cluster.asked(BACKLOG_S, a=3) == ({(1, "a"): SPARE} if expected else {})


def test_bursts_get_no_replica_and_a_backlog_gets_one_at_a_time():
    cluster = Cluster({"a": loaded()}, EMPTY, EMPTY)
    assert not any(cluster.asked(tenths / 10, a=int(tenths % 20 < 10)) for tenths in range(100))
    asked = [cluster.asked(tenths / 10, a=3) for tenths in range(100, 130)][-1]
    ((host, _),) = asked
    cluster.report(host, a={"status": "loading"})
    assert cluster.asked(13.0, a=3) == asked
    cluster.report(host, a=loaded())
    assert cluster.asked(13.1, a=3) == {}


def test_a_model_in_use_gets_its_prefill_worker():
    assert Cluster({"a": loaded()}, {"a": {"role": "prefill"}}, EMPTY).asked(a=0) == {(1, "a"): SPARE}


def test_a_replica_without_work_is_left_to_become_idle():
    cluster, need = Cluster({"a": loaded()}, {"a": loaded()}), Need(weights={"w"})
    assert cluster.wants(a=need).keys() == {(0, "a"), (1, "a")}
    cluster.workers_on(1)[0].claims.add(Claim(1, True))
    assert cluster.wants(a=need) == {(1, "a"): hpb.Want(model="a", need=KEEP, held_weights=["w"])}


@pytest.mark.parametrize(
    ("other", "is_held"), [(EMPTY, True), ({"a": loaded(weights="new")}, True), ({"a": loaded()}, False)]
)
def test_a_retiring_worker_is_held_only_for_weights_that_no_other_has(other, is_held):
    wants = Cluster({"a": loaded(retiring=True)}, other).wants(a=Need(weights={"w"}))
    assert ((0, "a") in wants and wants[0, "a"].held_weights == ["w"]) == is_held
    assert not any(want.need for want in wants.values()), "running streams alone load nothing"


def test_of_two_retiring_replicas_only_the_one_with_work_is_held():
    cluster, need = Cluster({"a": loaded(retiring=True)}, {"a": loaded(retiring=True)}), Need(weights={"w"})
    assert cluster.wants(a=need).keys() == {(0, "a"), (1, "a")}, "a job between two attempts may need either"
    cluster.workers_on(1)[0].claims.add(Claim(1, True))
    assert cluster.wants(a=need) == {(1, "a"): hpb.Want(model="a", need=KEEP, held_weights=["w"])}


@pytest.mark.parametrize("seed", range(30))
def test_coordinators_that_list_their_hosts_in_any_order_ask_the_same_one(seed):
    rng = random.Random(seed)
    states = [EMPTY, EMPTY, BUSY, {"b": loaded(40)}, {"c": loaded(41)}, {"c": loaded()}, {"a": {"failure": "no"}}]
    hosts = [EMPTY if seed % 2 else BUSY, *rng.choices(states, k=5)]
    choices = set()
    for _ in range(4):
        cluster = Cluster(*hosts)
        for model in (model for host in cluster.hosts for model in host.offers if model.idle_s):
            model.idle_s += rng.uniform(0, 0.5)
        rng.shuffle(cluster.hosts)
        ((host, _),) = cluster.asked(rng.uniform(0, 1e6), a=rng.randint(1, 9))
        choices.add(cluster.hosts[host].id)
    assert len(choices) == 1
