"""The planner's choices, on workers whose pace is given."""

import pytest

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.bench.samples import summarize
from kvrelay_cli.bench.workloads import Shape
from kvrelay_cli.simulation import Machine, Simulation, report_of
from kvrelay_common.limits import MAX_INDEXED_PAGES
from kvrelay_coordinator.core.cluster.catalog import Pin
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import Backoff, Claim
from kvrelay_coordinator.core.placement.need import Need
from kvrelay_coordinator.core.placement.planner import Policy, Wait
from kvrelay_coordinator.core.placement.queue import Queue, Ticket

CPU = Machine(360, 85, state_token_bytes=23_000, prompt_tokens=768)
AUTO = Policy("auto", 0.25)
PIN = Pin("simulated", "simulated", CPU.cells, 1)


def fleet(*roles, pinned=False, machines=None):
    directory = Directory([f"{role}-{index}" for index, role in enumerate(roles)])
    for view, role, machine in zip(directory.views, roles, machines or [CPU] * len(roles), strict=True):
        report = report_of(machine, view.address, role)
        report.pinned = report.caches = pinned
        view.update(report)
    return directory


def need(n_tokens, first=0):
    return Need(PIN, PromptKeys([first, *range(n_tokens - 1)], ""), 128)


def chosen(directory, wanted, now_s=0):
    plan = directory.plan(wanted, AUTO, now_s)
    return plan.prefill and plan.prefill.address, plan.decode.address, plan.reason


def hold(view, wanted, n_tokens):
    keys = wanted.prompt.under(view.fingerprint)
    pages = [wpb.CachedPage(key=key) for key in keys.boundaries[1 : n_tokens // 256 + 1]]
    if n_tokens % 256:
        parent = keys.boundaries[n_tokens // 256]
        pages.append(wpb.CachedPage(key=keys.short(n_tokens), parent=parent, short_tokens=n_tokens % 256))
    view.index.update(wpb.WatchResponse(pages_added=pages))


def queue_prompts(view, count):
    view.claims.update(Claim(2000, False, range(2000)) for _ in range(count))


def run_streams(view, count):
    view.claims.update(Claim(100, True) for _ in range(count))


def test_an_idle_pair_hands_off_long_prompts_only():
    pair = fleet("prefill", "decode")
    assert chosen(pair, need(2000)) == ("prefill-0", "decode-1", "prefill_role")
    assert chosen(pair, need(50)) == (None, "decode-1", "short_prompt")


@pytest.mark.parametrize(("pinned", "expected"), [(False, "local_is_sooner"), (True, "pinned_roles")])
def test_an_idle_decode_worker_reads_while_the_prefill_worker_has_a_queue(pinned, expected):
    pair = fleet("prefill", "decode", pinned=pinned)
    queue_prompts(pair.views[0], 2)
    assert chosen(pair, need(2000))[2] == expected


@pytest.mark.parametrize(("pinned", "expected"), [(False, "prefill-0"), (True, "decode-1")])
def test_an_idle_prefill_worker_decodes_while_the_decode_worker_is_crowded(pinned, expected):
    pair = fleet("prefill", "decode", pinned=pinned)
    run_streams(pair.views[1], 5)
    assert chosen(pair, need(50))[1] == expected


def test_load_is_spread_over_equal_workers():
    queue = Queue(fleet("prefill", "prefill", "decode", "decode"), Policy("remote", 0.25), 30)
    for number in range(4):
        queue.add(Ticket((number, 0), need(600, first=number)))
    plans = [placement.plan for _, placement in queue.dispatch(0)]
    assert [plan.prefill.address for plan in plans] == ["prefill-0", "prefill-1"] * 2
    assert [plan.decode.address for plan in plans] == ["decode-2", "decode-3"] * 2


def test_a_slow_link_keeps_the_prompt_local():
    pair = fleet("prefill", "decode")
    pair.views[0].report.link_bytes_per_s["decode-1"] = 1e6
    assert chosen(pair, need(2000))[2] == "local_is_sooner"


def test_the_faster_prefill_worker_is_chosen_until_it_has_a_queue():
    three = fleet("prefill", "prefill", "decode", machines=[CPU, Machine(900, 85, prompt_tokens=768), CPU])
    assert chosen(three, need(2000))[0] == "prefill-1"
    queue_prompts(three.views[1], 3)
    assert chosen(three, need(2000))[0] == "prefill-0"


def test_overlap_is_weighed_against_load():
    two, wanted = fleet("decode", "decode"), need(2264)
    hold(two.views[1], wanted, 2200)
    assert chosen(two, wanted) == (None, "decode-1", "cached")
    run_streams(two.views[1], 6)
    plan = two.plan(wanted, AUTO, 0)
    assert (plan.decode.address, plan.source.address, plan.cached_tokens) == ("decode-0", "decode-1", 2200)


def test_among_a_thousand_workers_the_one_with_the_prefix_is_found():
    many, wanted = fleet(*["decode"] * 1000), need(2100)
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
    queue.add(Ticket((0, 0), need(2000)))
    ((_, placement),) = queue.dispatch(0)
    placement.move = lambda: None
    assert (placement.prefiller.address, queue.to_move(0)) == ("prefill-0", None)
    pair.views[1].claims = {placement.decode_claim}
    assert (queue.to_move(0), queue.to_move(0)) == (placement, None)

    # The new worker refuses at first. For a while, that does not send the prompt back.
    queue.free(placement)
    pair.views[1].full_until_s = 10
    assert pair.plan(placement.need, AUTO, 1) is Wait.FOR_ROOM
    assert chosen(pair, placement.need, 3)[1] == "prefill-0"


@pytest.mark.parametrize(("left", "reader"), [("decode-1", "prefill-0"), ("prefill-0", "decode-1")])
def test_a_moved_prefill_says_so_and_blames_no_worker(left, reader):
    wanted = need(2000)
    wanted.moved_from, wanted.moving_until_s = left, 2
    plan = fleet("prefill", "decode").plan(wanted, AUTO, 0)
    assert (plan.reader.address, plan.reason, plan.fallback) == (reader, "moved", None)


def test_a_failing_worker_is_backed_off_and_probed_back_in():
    two = fleet("decode", "decode")
    run_streams(two.views[1], 3)
    for _ in range(3):
        two.views[0].backoff.failed(10)
    assert [chosen(two, need(50), now_s)[1] for now_s in (10.4, 10.6)] == ["decode-1", "decode-0"]
    two.views[0].backoff.failed(10.6)
    assert two.views[0].backoff == Backoff(4, 11.6)


def test_in_simulation_auto_beats_a_fixed_pair_and_keeps_the_budget():
    def simulate(pinned):
        return summarize(Simulation([CPU, CPU], ["prefill", "decode"], AUTO, 5e8, pinned).run(Shape()))

    auto, fixed = simulate(False), simulate(True)
    assert auto["tokens_per_s"] > fixed["tokens_per_s"]
    assert auto["first_token_p50_s"] < fixed["first_token_p50_s"]
    assert fixed["worst_gap_ms"] < auto["worst_gap_ms"] <= 250


def test_images_go_to_a_worker_with_the_projector():
    directory = fleet("prefill", "decode")
    prefill, decode = directory.views
    wanted = need(50)
    wanted.projector = prefill.report.projector = "p"
    assert chosen(directory, wanted) == ("prefill-0", "decode-1", "needs_projector")
    assert not directory.plan(wanted, AUTO, 0).may_go_local
    queue_prompts(prefill, 8)
    assert directory.plan(wanted, AUTO, 0) is Wait.FOR_ROOM
    prefill.claims.clear()
    wanted.local_only = prefill.report.pinned = True
    assert chosen(directory, wanted) == (None, "prefill-0", "only_reader")
    prefill.lost()
    assert directory.plan(wanted, AUTO, 0) is Wait.FOR_WORKER
    decode.report.projector = "p"
    assert chosen(directory, wanted)[:2] == (None, "decode-1")


def test_a_cap_keeps_long_prompts_off_a_slow_worker_even_while_it_is_idle():
    directory = fleet("prefill", "decode")
    prefill, decode = directory.views
    queue_prompts(prefill, 4)
    assert chosen(directory, need(2000)) == (None, "decode-1", "local_is_sooner")
    decode.report.max_prefill_tokens = 1000
    assert chosen(directory, need(2000)) == ("prefill-0", "decode-1", "prefill_cap")
    prefill.report.pinned = True
    assert directory.plan(need(2000), Policy("local", 0.25), 0).decode is decode
    hold(decode, wanted := need(2000), 1536)  # what counts is the rest
    assert chosen(directory, wanted)[:2] == (None, "decode-1")
