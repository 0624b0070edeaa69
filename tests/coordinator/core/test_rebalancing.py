"""When a running stream moves and when it stays, and what whole loads come to in the simulator."""

import itertools
import random
from dataclasses import replace

import pytest

from coordinator.core.fleets import AUTO, CPU, demand, fleet, queue_prompts, report, run_streams
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.bench.samples import summarize
from kvrelay_cli.bench.traces import Recorded, Scaling
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.simulation import Cluster, LlamaServers, Machine, closed_loop, run
from kvrelay_coordinator.core.placement.load import Load
from kvrelay_coordinator.core.placement.policies.local import Local
from kvrelay_coordinator.core.placement.queue import MoveStream, Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket

SMALL_CPU = Machine(215, 42, 0.9, 23_000, 768)
GPU = Machine(8000, 90, 0.03, 131_072, 4000, slots=64)
_numbers = itertools.count()


def movers(*roles, policy=AUTO, **how):
    directory = fleet(*roles, **how)
    for view in directory.views:
        view.report.features.append(wpb.FEATURE_MOVES)
        view.report.link_bytes_per_s.update({other.address: 1e9 for other in directory.views})
        report(view)
    return Queue(directory, policy, 30), directory.views


def start_streams(queue, views, home, count, n_tokens=100, movable=True, max_tokens=500):
    """Streams that run on `home`, since every other worker was full when they came."""
    for view in views:
        view.full_until_s = 0 if view is home else 1
    for number in itertools.islice(_numbers, count):
        queue.add(Ticket(Order(number, 0), replace(demand(n_tokens, number), max_tokens=max_tokens)), 0)
    placements = [placement for _, placement in queue.dispatch(0)]
    for view in views:
        view.full_until_s = 0
    for placement in placements:
        placement.is_interruptible = True
        queue.prefilled(placement, whole=True)
        queue.streaming(placement, movable=movable)
    assert len(placements) == count
    return placements


def settle(queue, ticks=60):
    """Lets every move succeed, and returns how many there were."""
    n_moves = 0
    for now_s in range(ticks):
        for placement, _ in queue.rebalance(now_s):
            queue.move_ended(placement, now_s, moved=True)
            n_moves += 1
    return n_moves


def slots(views):
    return [len(view.claims) for view in views]


@pytest.mark.parametrize(("count", "after"), [(1, [0, 1]), (2, [1, 1]), (3, [1, 2]), (8, [4, 4])])
def test_streams_spread_to_an_idle_worker_whatever_its_role(count, after):
    queue, views = movers("prefill", "decode", machines=[SMALL_CPU] * 2)
    start_streams(queue, views, views[1], count)
    assert (settle(queue), slots(views)) == (after[0], after)


def test_a_long_prompt_has_its_worker_cleared():
    queue, views = movers("both", "both", machines=[SMALL_CPU] * 2)
    start_streams(queue, views, views[0], 1)
    start_streams(queue, views, views[1], 1)
    assert settle(queue) == 0
    queue_prompts(views[0], 1)
    assert (settle(queue), slots(views)) == (1, [1, 2])


@pytest.mark.parametrize("why", ["pinned", "route", "link", "ending", "unmovable", "old", "flags", "small", "gpu"])
def test_a_stream_stays(why):
    how = {"pinned": why == "pinned", "machines": [GPU if why == "gpu" else SMALL_CPU] * 2}
    roles = ("prefill", "decode") if why == "pinned" else ("both", "both")
    queue, (idle, crowded) = movers(*roles, policy=Local(0.25) if why == "route" else AUTO, **how)
    start_streams(
        queue, [idle, crowded], crowded, 4, movable=why != "unmovable", max_tokens=5 if why == "ending" else 500
    )
    if why == "link":
        crowded.report.link_bytes_per_s[idle.address] = 1e5
    if why == "old":
        del idle.report.features[:]
    if why == "flags":
        idle.report.status.fingerprint["type_k"] = "q8_0"
        idle.fingerprint = b"other"
    report(idle, **({"context_tokens": 300} if why == "small" else {}))
    assert settle(queue) == 0


@pytest.mark.parametrize("ending", ["moved", "failed", "freed"])
def test_a_move_holds_two_slots_until_it_ends(ending):
    queue, views = movers("both", "both", machines=[SMALL_CPU] * 2)
    start_streams(queue, views, views[0], 6)
    ((placement, target),) = queue.rebalance(0)
    assert (target, slots(views), queue.rebalance(0)) == (views[1], [6, 1], [])
    if ending == "freed":
        queue.free(placement)
    queue.move_ended(placement, 0, moved=ending == "moved")
    assert slots(views) == {"moved": [5, 1], "failed": [6, 0], "freed": [5, 0]}[ending]
    assert placement.plan.decode is views[ending == "moved"]


def test_moves_that_keep_failing_are_tried_ever_more_rarely():
    queue, views = movers("both", "both", machines=[SMALL_CPU] * 2)
    start_streams(queue, views, views[0], 8)
    tries = 0
    for tick in range(600):
        for placement, _ in queue.rebalance(tick / 10):
            queue.move_ended(placement, tick / 10, moved=False)
            tries += 1
    assert 3 < tries < 13


def test_a_stream_that_must_leave_goes_as_soon_as_there_is_room_under_any_policy():
    queue, views = movers("both", "both", policy=Local(0.25))
    first, second = start_streams(queue, views, views[0], 2)
    run_streams(views[1], 7)
    views[0].state = "draining"
    assert [queue.evacuate(each, 0) for each in (first, second)] == [[MoveStream(first, views[1])], []]
    queue.move_ended(first, 0, moved=True)
    assert queue.rebalance(1) == []
    queue.free(first)
    assert queue.rebalance(2) == [MoveStream(second, views[1])]


@pytest.mark.parametrize("seed", range(15))
def test_under_a_steady_load_moves_come_to_an_end_and_lower_the_cost(seed):
    rng = random.Random(seed)
    machines = [rng.choice([CPU, SMALL_CPU, GPU]) for _ in range(rng.choice([2, 3, 12]))]
    queue, views = movers(*["both"] * len(machines), machines=machines)
    n_streams = sum(len(start_streams(queue, views, view, rng.randint(0, 6))) for view in views)
    for view in views:
        queue_prompts(view, rng.choice([0, 0, 1, 2]))

    def cost_s():
        return sum(load.cost_s(load.streams) for load in (Load.of(view, AUTO.budget) for view in views))

    before_s, n_moves = cost_s(), settle(queue, 100)
    assert n_moves <= 2 * n_streams and (cost_s() < before_s) == bool(n_moves)
    assert settle(queue, 20) == 0 and all(len(view.claims) <= view.open_slots for view in views)


def test_a_plan_and_a_look_weigh_no_more_workers_in_a_larger_fleet(monkeypatch):
    def weighed(n_workers):
        queue, _ = movers(*["prefill", "decode"] * (n_workers // 2))
        for number in range(n_workers):
            queue.add(Ticket(Order(number, 0), demand(50, number)), 0)
        for _, placement in queue.dispatch(0):
            queue.prefilled(placement, whole=True)
            queue.streaming(placement, movable=True)
        loads = []
        with monkeypatch.context() as patch:
            patch.setattr(Load, "of", lambda *args, of=Load.of: loads.append(1) or of(*args))
            queue.add(Ticket(Order(n_workers, 0), demand(2000)), 0)
            assert len(queue.dispatch(0)) == 1
            queue.rebalance(0)
        return len(loads)

    assert max(map(weighed, (10, 100, 400))) <= 32


@pytest.mark.parametrize(
    ("machine", "shape"), [(SMALL_CPU, Shape()), (GPU, Shape(4000, (100, 200), 16, 48))], ids=["cpu", "gpu"]
)
def test_a_simulated_pair_keeps_up_with_two_llama_servers_within_the_gap(machine, shape):
    ours = summarize(run(Cluster([machine] * 2, ["prefill", "decode"], AUTO, 2e9, False), closed_loop(shape)))
    theirs = summarize(run(LlamaServers([machine] * 2), closed_loop(shape)))
    assert ours["tokens_per_s"] > 0.95 * theirs["tokens_per_s"]
    assert ours["first_token_p50_s"] < 1.25 * theirs["first_token_p50_s"]
    assert ours["worst_gap_ms"] <= 250 < theirs["worst_gap_ms"]


def test_unequal_machines_split_by_phase_with_no_roles():
    machines = [SMALL_CPU, replace(SMALL_CPU, prefill_tokens_per_s=70)]
    free, local = (Cluster(machines, ["both"] * 2, policy, 5e8, False) for policy in (AUTO, Local(0.25, 1.0)))
    speeds = [summarize(run(cluster, closed_loop(Shape())))["tokens_per_s"] for cluster in (free, local)]
    assert free.evaluated["machine-1"] < 0.3 * free.evaluated.total()
    assert free.generated["machine-1"] > 0.55 * free.generated.total()
    assert speeds[0] > 1.1 * speeds[1]


def test_conversations_evaluate_each_token_once_wherever_their_turns_run():
    trace = [
        Recorded(
            prompt_tokens=256 * turn,
            output_tokens=30,
            session=name,
            delay_s=1,
            blocks=tuple((name, n) for n in range(turn)),
        )
        for name in range(5)
        for turn in range(2, 7)
    ]
    cluster = Cluster([SMALL_CPU] * 2, ["prefill", "decode"], AUTO, 5e8, False)
    run(cluster, trace, Scaling(1, 256))
    assert cluster.evaluated.total() <= 1.05 * 5 * 6 * 256
