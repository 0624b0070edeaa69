"""The planner's choices, on workers whose pace is given."""

import pytest

from coordinator.core.fleets import AUTO, CPU, demand, fleet, hold, plan, queue_prompts, report, run_streams
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.bench.samples import summarize
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.simulation import Cluster, Machine, closed_loop, run
from kvrelay_common.limits import MAX_INDEXED_PAGES
from kvrelay_coordinator.core.cluster.workers import Backoff
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.lifecycle.plan import RouteReason
from kvrelay_coordinator.core.placement.planner import NoRoom, NoWorker, Planner
from kvrelay_coordinator.core.placement.policies.local import Local
from kvrelay_coordinator.core.placement.policies.remote import Remote
from kvrelay_coordinator.core.placement.queue import MovePrefill, Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket


def chosen(directory, wanted, now_s=0, **history):
    made = plan(directory, wanted, now_s=now_s, **history)
    return made.prefill.address if made.hands_off else None, made.decode.address, made.reason


def test_an_idle_pair_hands_off_long_prompts_only():
    pair = fleet("prefill", "decode")
    assert chosen(pair, demand(2000)) == ("prefill-0", "decode-1", "prefill_role")
    assert chosen(pair, demand(50)) == (None, "decode-1", "short_prompt")


@pytest.mark.parametrize(("pinned", "expected"), [(False, "local_is_sooner"), (True, "pinned_roles")])
def test_an_idle_decode_worker_reads_while_the_prefill_worker_has_a_queue(pinned, expected):
    pair = fleet("prefill", "decode", pinned=pinned)
    queue_prompts(pair.views[0], 2)
    assert chosen(pair, demand(2000))[2] == expected


@pytest.mark.parametrize(("pinned", "expected"), [(False, "prefill-0"), (True, "decode-1")])
def test_an_idle_prefill_worker_decodes_while_the_decode_worker_is_crowded(pinned, expected):
    pair = fleet("prefill", "decode", pinned=pinned)
    run_streams(pair.views[1], 5)
    assert chosen(pair, demand(50))[1] == expected


def test_load_is_spread_over_equal_workers():
    queue = Queue(fleet("prefill", "prefill", "decode", "decode"), Remote(0.25), 30)
    for number in range(4):
        queue.add(Ticket(Order(number, 0), demand(600, first=number)), 0)
    plans = [placement.plan for _, placement in queue.dispatch(0)]
    assert [made.prefill.address for made in plans] == ["prefill-0", "prefill-1"] * 2
    assert [made.decode.address for made in plans] == ["decode-2", "decode-3"] * 2


def test_a_slow_link_keeps_the_prompt_local():
    pair = fleet("prefill", "decode")
    pair.views[0].report.link_bytes_per_s["decode-1"] = 1e6
    assert chosen(pair, demand(2000))[2] == "local_is_sooner"


def test_the_faster_prefill_worker_is_chosen_until_it_has_a_queue():
    three = fleet("prefill", "prefill", "decode", machines=[CPU, Machine(900, 85, prompt_tokens=768), CPU])
    assert chosen(three, demand(2000))[0] == "prefill-1"
    queue_prompts(three.views[1], 3)
    assert chosen(three, demand(2000))[0] == "prefill-0"


def test_overlap_is_weighed_against_load():
    two, wanted = fleet("decode", "decode"), demand(2264)
    hold(two.views[1], wanted, 2200)
    assert chosen(two, wanted) == (None, "decode-1", "cached")
    run_streams(two.views[1], 6)
    made = plan(two, wanted)
    assert (made.decode.address, made.source.address, made.cached_tokens) == ("decode-0", "decode-1", 2200)


def test_among_a_thousand_workers_the_one_with_the_prefix_is_found():
    many, wanted = fleet(*["decode"] * 1000), demand(2100)
    hold(many.views[777], wanted, 2048)
    assert chosen(many, wanted) == (None, "decode-777", "cached")


def test_the_index_is_bounded():
    (view,) = fleet("both").views
    view.index.update(wpb.WatchResponse(pages_added=[{"key": key} for key in range(MAX_INDEXED_PAGES + 10)]))
    assert len(view.index) == MAX_INDEXED_PAGES


def test_a_prefill_moves_once_to_a_worker_that_has_become_idle():
    pair = fleet("prefill", "decode")
    queue_prompts(pair.views[0], 1)
    queue_prompts(pair.views[1], 4)
    queue = Queue(pair, AUTO, 30)
    queue.add(Ticket(Order(0, 0), wanted := demand(2000)), 0)
    ((_, placement),) = queue.dispatch(0)
    placement.is_interruptible = True
    assert (placement.plan.prefill.address, queue.rebalance(0)) == ("prefill-0", [])
    pair.views[1].claims &= {placement.decode_claim}
    assert (queue.rebalance(0), queue.rebalance(0)) == ([MovePrefill(placement)], [])

    # The new worker refuses at first. For a while, that does not send the prompt back.
    queue.free(placement)
    pair.views[1].full_until_s = 10
    moved = {"moved_from": "prefill-0", "moving_until_s": 2}
    assert isinstance(plan(pair, wanted, now_s=1, **moved), NoRoom)
    assert chosen(pair, wanted, 3, **moved)[1] == "prefill-0"


@pytest.mark.parametrize(("left", "prefill"), [("decode-1", "prefill-0"), ("prefill-0", "decode-1")])
def test_a_moved_prefill_says_so_and_blames_no_worker(left, prefill):
    made = plan(fleet("prefill", "decode"), demand(2000), moved_from=left, moving_until_s=2)
    assert (made.prefill.address, made.reason, made.fallback) == (prefill, "moved", None)


def test_a_failing_worker_is_backed_off_and_probed_back_in():
    two = fleet("decode", "decode")
    run_streams(two.views[1], 3)
    for _ in range(3):
        two.views[0].backoff.failed(10)
    assert [chosen(two, demand(50), now_s)[1] for now_s in (10.4, 10.6)] == ["decode-1", "decode-0"]
    two.views[0].backoff.failed(10.6)
    assert two.views[0].backoff == Backoff(4, 11.6)


def test_in_simulation_auto_beats_a_fixed_pair_and_keeps_the_budget():
    def simulate(pinned):
        return summarize(run(Cluster([CPU, CPU], ["prefill", "decode"], AUTO, 5e8, pinned), closed_loop(Shape())))

    auto, fixed = simulate(False), simulate(True)
    assert auto["tokens_per_s"] > fixed["tokens_per_s"]
    assert auto["first_token_p50_s"] < fixed["first_token_p50_s"]
    assert fixed["worst_gap_ms"] < auto["worst_gap_ms"] <= 250


def test_images_go_to_a_worker_with_the_projector():
    directory = fleet("prefill", "decode")
    prefill, decode = directory.views
    wanted = demand(50, projector="p")
    report(prefill, projector="p")
    assert chosen(directory, wanted) == ("prefill-0", "decode-1", "needs_projector")
    assert not plan(directory, wanted).may_go_local
    queue_prompts(prefill, 8)
    assert isinstance(plan(directory, wanted), NoRoom)
    prefill.claims.clear()
    report(prefill, pinned=True)
    assert chosen(directory, wanted, handoffs_failed=True) == (None, "prefill-0", "only_reader")
    prefill.lost()
    assert isinstance(plan(directory, wanted), NoWorker)
    report(decode, projector="p")
    assert chosen(directory, wanted)[:2] == (None, "decode-1")


def test_a_cap_keeps_long_prompts_off_a_slow_worker_even_while_it_is_idle():
    directory = fleet("prefill", "decode")
    prefill, decode = directory.views
    queue_prompts(prefill, 4)
    assert chosen(directory, demand(2000)) == (None, "decode-1", "local_is_sooner")
    report(decode, max_prefill_tokens=1000)
    assert chosen(directory, demand(2000)) == ("prefill-0", "decode-1", "prefill_cap")
    report(prefill, pinned=True)
    assert plan(directory, demand(2000), Local(0.25)).decode is decode
    hold(decode, wanted := demand(2000), 1536)  # what counts is the rest
    assert chosen(directory, wanted)[:2] == (None, "decode-1")


@pytest.mark.parametrize("policy", [AUTO, Remote(0.25)])
def test_two_prefill_workers_among_many_get_every_long_prompt(policy):
    directory = fleet(*["prefill"] * 2, *["decode"] * 38, pinned=True)
    for view in directory.views[2:]:
        report(view, max_prefill_tokens=500)
    planner = Planner(directory, policy)
    plans = [planner.plan(demand(2000, first), History(), {}, 0) for first in range(200)]
    assert {(made.prefill.role, made.decode.role, made.fallback) for made in plans} == {("prefill", "decode", None)}


@pytest.mark.parametrize("policy", [AUTO, Remote(0.25)])
def test_a_pinned_decode_worker_prefills_only_when_no_prefill_worker_is_up(policy):
    pair = fleet("prefill", "decode", pinned=True)
    assert not plan(pair, demand(2000), policy).may_go_local
    queue_prompts(pair.views[0], 8)
    assert isinstance(plan(pair, demand(2000), policy), NoRoom)
    pair.views[0].lost()
    made = plan(pair, demand(2000), policy)
    assert (made.prefill.address, made.fallback.reason) == ("decode-1", "prefill_unavailable")


def test_a_request_may_remember_a_worker_that_has_left():
    directory = fleet(*["both"] * 40)
    directory.hide(directory.views[0])
    made = Planner(directory, AUTO).plan(demand(300), History(resend_from="both-0"), {"both-0": 256}, 0)
    assert made.decode in directory.views


def test_the_released_route_reasons_keep_their_values():
    released = """short_prompt cached handoff_is_sooner prefill_role spares_streams local_is_sooner
        route_remote route_local pinned_roles named moved needs_projector prefill_cap only_reader no_prefill_worker
        no_decode_worker handoffs_failed decode_workers_busier"""
    assert set(released.split()) <= set(RouteReason)
