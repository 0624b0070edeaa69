"""Who gets a host's room, on a clock that the tests turn."""

from collections import Counter

import pytest

from kvrelay_cli.host.config import OnDemandConfig
from kvrelay_cli.host.room import Leaving, Model, Need, Room, Trouble

TICK_S = 0.1


class Scene:
    """A room whose workers do as they are told. Those of the models in `busy` have streams."""

    def __init__(self, load_s=1.0, **config):
        self.room, self.now_s, self._load_s = Room(OnDemandConfig(**config)), 100.0, load_s
        self.room.models = {name: Model(name, version=1) for name in "abcd"}
        self.busy, self.loads, self.troubles = set(), [], {}
        self._seen = set()

    def __getitem__(self, name):
        return self.room.models[name]

    @property
    def serving(self):
        return "".join(sorted(tenant.model.name for tenant in self.room.tenants if tenant.is_serving))

    def tenant(self, name):
        return self.room.tenants_of(self[name])[0]

    def end(self, tenant, trouble=Trouble.ACCIDENT):
        self.room.ended(tenant, self.now_s, trouble=trouble, reason="why", exit_code=1)

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now_s += TICK_S
            for tenant in list(self.room.tenants):
                self._act(tenant)
            self.room.step(self.now_s)
            assert len(self.room.tenants) <= self.room._config.most_workers
        return self.serving

    def _act(self, tenant):
        name = tenant.model.name
        if tenant not in self._seen:
            self._seen.add(tenant)
            self.loads.append(name)
        if tenant.stopping:
            assert not tenant.busy
            self.end(tenant)
        elif tenant.ready_s is not None:
            tenant.busy, tenant.is_draining = name in self.busy, tenant.should_drain
        elif self.now_s - tenant.started_s >= self._load_s:
            if trouble := self.troubles.get(name, lambda: None)():
                self.end(tenant, trouble)
            else:
                self.room.loaded(tenant, f"{name}{tenant.version}", self.now_s)

    def use(self, names):
        """A short request for each, one after the other."""
        for name in names:
            self[name].need = Need.WAITING
            while name not in self.run(TICK_S):
                assert self.now_s < 1000
            self[name].need = None
            self.run(1)

    def replace(self, name):
        self[name].version = self[name].proven = self[name].version + 1


def test_the_idle_model_that_was_used_least_recently_makes_room():
    scene = Scene(models_max=3)
    scene.use("abcad")
    assert (scene.serving, scene.loads) == ("acd", list("abcd"))


def test_a_busy_model_stays_while_there_is_an_idle_one():
    scene = Scene(models_max=2, turn=0)
    scene.use("ab")
    scene.busy = {"a"}
    scene["b"].need = Need.NONE
    scene.run(5)
    scene["b"].need, scene["c"].need = None, Need.WAITING
    assert scene.run(3) == "ac"
    assert scene.loads == list("abc")


def test_a_retiring_worker_keeps_its_streams_for_as_long_as_they_run():
    scene = Scene()
    scene.use("a")
    scene.busy, scene["b"].need = {"a"}, Need.WAITING
    assert scene.run(8) == "a"
    assert scene.run(600) == ""
    assert scene.tenant("a").is_draining and not scene.tenant("a").stopping
    scene.busy = set()
    assert scene.run(2) == "b"


@pytest.mark.parametrize(("load_s", "turn_s"), [(1, 10), (10, 40)])
def test_models_that_are_always_wanted_take_equal_turns(load_s, turn_s):
    scene, served = Scene(load_s), Counter()
    for name in "abc":
        scene[name].need = Need.WAITING
    for _ in range(9 * (turn_s + load_s)):
        served[scene.run(1)] += 1
    assert scene.loads == list("abc" * 3)
    assert min(served[name] for name in "abc") > 2.5 * turn_s


def test_the_gap_between_two_requests_does_not_cost_a_model_its_room():
    scene = Scene()
    scene.use("a")
    scene.busy = {"a"}
    scene.run(TICK_S)
    scene["b"].need = Need.WAITING
    for _ in range(15):
        scene.busy = {"a"}
        scene.run(0.2)
        scene.busy = set()
        assert scene.run(0.3) == "a"


def test_a_model_that_turns_idle_gives_its_room_before_a_long_stream_ends():
    scene = Scene(models_max=2, turn=0)
    scene.use("ab")
    scene.busy = {"a", "b"}
    scene.run(TICK_S)
    scene["c"].need = Need.WAITING
    assert scene.run(5) == "b"
    scene.busy, scene["a"].need = {"a"}, Need.WAITING
    assert scene.run(3) == "ac"
    assert scene.loads == list("abc")


def test_a_worker_stays_after_all_if_the_other_model_is_no_longer_wanted():
    scene = Scene(turn=0)
    scene.use("a")
    scene.busy, scene["a"].need, scene["b"].need = {"a"}, Need.WAITING, Need.WAITING
    assert scene.run(2) == ""
    scene["b"].need = None
    assert (scene.run(0.2), scene.loads) == ("a", ["a"])
    assert not scene.tenant("a").should_drain


def test_held_weights_put_off_the_drain():
    scene = Scene()
    scene.use("a")
    scene["a"].held_weights = frozenset({"a1"})
    scene.room.unload(scene["a"])
    scene.run(60)
    assert not scene.tenant("a").should_drain
    scene["a"].held_weights = frozenset()
    scene.run(0.5)
    assert not scene.room.tenants


def test_a_spare_replica_takes_only_the_room_of_a_model_that_has_long_been_idle():
    scene = Scene()
    scene.use("a")
    scene.busy, scene["b"].need = {"a"}, Need.SPARE
    assert scene.run(60) == "a"
    scene.busy = set()
    assert (scene.run(9), scene.run(3)) == ("a", "b")


def test_an_idle_model_is_unloaded_after_its_time():
    scene = Scene(models_max=2, idle_unload=30)
    scene.use("ab")
    scene.busy = {"b"}
    assert (scene.run(20), scene.run(600)) == ("ab", "b")


def test_a_load_that_has_begun_is_finished():
    scene = Scene()
    scene["a"].need = Need.WAITING
    scene.run(0.2)
    scene["a"].need = None
    assert scene.run(2) == "a"


@pytest.mark.parametrize(("trouble", "tries"), [(Trouble.REFUSED, 1), (Trouble.TOO_LARGE, 1), (Trouble.ACCIDENT, 2)])
def test_a_failed_load_is_not_tried_again_until_an_operator_asks(trouble, tries):
    scene = Scene()
    scene.troubles["a"], scene["a"].need = lambda: trouble, Need.WAITING
    scene.run(600)
    assert (len(scene.loads), scene["a"].failure, scene["a"].queued_s) == (tries, "why", None)
    scene.troubles, scene["a"].need = {}, None
    scene.room.load(scene["a"])
    assert (scene.run(2), scene["a"].failure) == ("a", "")


def test_a_model_that_does_not_fit_beside_others_gets_more_room():
    scene = Scene(models_max=4)
    scene.use("abc")
    scene.troubles["d"] = lambda: len(scene.room.tenants) > 2 and Trouble.TOO_LARGE
    scene.use("d")
    assert (scene.serving, scene["d"].failure) == ("cd", "")


def test_a_worker_that_keeps_crashing_is_started_ever_more_slowly():
    scene, waits = Scene(), []
    scene.use("a")
    for _ in range(7):
        scene.end(scene.tenant("a"))
        crashed_s = scene.now_s
        while not scene.run(TICK_S):
            pass
        waits.append(round(scene.tenant("a").started_s - crashed_s))
    assert waits == [1, 2, 4, 8, 16, 30, 30]


def test_new_files_load_beside_the_old_where_there_is_room():
    scene = Scene(models_max=2)
    scene.use("a")
    scene.replace("a")
    assert {scene.run(TICK_S) for _ in range(20)} == {"a"}
    assert [tenant.weights for tenant in scene.room.tenants] == ["a2"]


def test_without_room_new_files_take_that_of_the_old_and_of_no_other_model():
    scene = Scene(models_max=2)
    scene.use("ba")
    scene.replace("a")
    assert (scene.run(3), scene.loads, scene.tenant("a").weights) == ("ab", list("baa"), "a2")


def test_a_worker_is_not_given_up_for_files_that_are_unproven_or_fail():
    scene = Scene(models_max=2)
    scene.use("a")
    scene["a"].version, scene["a"].need = 2, Need.WAITING
    assert (scene.run(60), scene.loads) == ("a", ["a"])
    scene["a"].proven, scene.troubles["a"] = 2, lambda: Trouble.REFUSED
    assert (scene.run(60), scene.tenant("a").weights, scene["a"].failure) == ("a", "a1", "why")


def test_no_worker_is_given_up_while_no_other_could_start():
    scene = Scene()
    scene.use("a")
    scene.room.paused, scene["b"].need = True, Need.WAITING
    assert scene.run(60) == "a"
    scene.room.paused = False
    assert scene.run(2) == "b"


def test_a_drained_host_unloads_everything_and_loads_nothing():
    scene = Scene(models_max=2)
    scene.use("a")
    scene.room.draining, scene["b"].need = True, Need.WAITING
    scene.run(TICK_S)
    assert scene.tenant("a").leaving is Leaving.DRAINED
    assert (scene.run(5), scene.loads) == ("", ["a"])
    scene.room.draining = False
    assert scene.run(2) == "b"
