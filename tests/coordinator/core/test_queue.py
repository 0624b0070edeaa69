"""Who waits behind whom, and what waiting costs."""

import pytest

from coordinator.core.fleets import AUTO, demand, fleet, hold, queue_prompts, report, run_streams
from kvrelay_coordinator.core.placement.planner import Planner
from kvrelay_coordinator.core.placement.prefixes import Prefixes
from kvrelay_coordinator.core.placement.queue import Expire, Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket


def queued(directory, *demands):
    queue = Queue(directory, AUTO, 30)
    tickets = [Ticket(Order(number, 0), wanted) for number, wanted in enumerate(demands)]
    for ticket in tickets:
        queue.add(ticket, 0)
    return queue, tickets


def placed(queue):
    return {ticket.order.request: placement.plan.decode.address for ticket, placement in queue.dispatch(0)}


@pytest.mark.parametrize("n_workers", [2, 40])
@pytest.mark.parametrize("rare", [demand(300, projector="p"), demand(5000)], ids=["projector", "context"])
def test_a_wait_for_a_rare_worker_holds_up_nobody_else(rare, n_workers):
    directory = fleet(*["both"] * n_workers)
    special, *others = directory.views
    report(special, projector="p")
    for view in others:
        report(view, context_tokens=1000)
    run_streams(special, 8)
    queue, _ = queued(directory, rare, demand(300, 1), demand(50, 2))
    assert set(placed(queue)) == {1, 2}
    special.claims.pop()
    assert set(placed(queue)) == {0}


def test_small_jobs_do_not_take_the_room_that_a_large_one_waits_for():
    (view,) = (directory := fleet("both")).views
    view.report.status.cells = 3000
    queue_prompts(view, 1)
    queue, _ = queued(directory, demand(2000), demand(50, 1))
    assert placed(queue) == {}
    view.claims.clear()
    assert list(placed(queue)) == [0, 1]


def test_short_and_cached_prompts_pass_one_that_waits_for_the_prefill_worker():
    pair, turn = fleet("prefill", "decode", pinned=True), demand(2100, 2)
    queue_prompts(pair.views[0], 8)
    hold(pair.views[1], turn, 2048)
    queue, _ = queued(pair, demand(2000), demand(50, 1), turn, demand(2000, 3))
    assert placed(queue) == {1: "decode-1", 2: "decode-1"}


def test_a_worker_that_joins_takes_those_that_fit_it():
    directory = fleet("both")
    run_streams(directory.views[0], 8)
    queue, _ = queued(directory, demand(5000), demand(300, 1))
    assert placed(queue) == {}
    small = fleet("both", "both").views[1]
    report(small, context_tokens=1000)
    directory.add("both-1").update(small.report)
    assert placed(queue) == {1: "both-1"}


def test_choices_of_one_prompt_wait_for_the_first_and_then_find_its_state():
    wanted = demand(600)
    queue, tickets = queued(fleet("both", pinned=True), wanted, wanted, wanted, demand(50, 1))
    (_, leader), (other, _) = queue.dispatch(0)
    assert (other, len(queue.waiting)) == (tickets[3], 2)
    queue.withdraw(tickets[1])
    queue.prefilled(leader, whole=True)
    ((follower, placement),) = queue.dispatch(0)
    assert (follower, placement.plan.cached_tokens, queue.waiting) == (tickets[2], 600, {})


def test_each_ticket_has_its_own_time_to_wait_for_a_worker():
    directory = fleet("both")
    directory.views[0].lost()
    queue, (early,) = queued(directory, demand(50))
    assert queue.dispatch(0) == []
    queue.add(late := Ticket(Order(1, 0), demand(50)), 20)
    assert [queue.dispatch(now_s) for now_s in (29, 30, 49, 50)] == [[], [Expire(early)], [], [Expire(late)]]


@pytest.mark.parametrize("obstacle", ["full", "down", "named", "following"])
def test_a_dispatch_plans_once_however_many_wait(obstacle, monkeypatch):
    (view,) = (directory := fleet("both", pinned=True)).views
    wanted = demand(600, decode_worker="both-0" if obstacle == "named" else "")
    if obstacle == "down":
        view.lost()
    elif obstacle != "following":
        run_streams(view, 8)
    queue, tickets = queued(directory, *[wanted] * 2000)
    queue.dispatch(0)
    looks, plan, follows = [], Planner.plan, Prefixes.follow
    monkeypatch.setattr(Planner, "plan", lambda *args, **more: looks.append("plan") or plan(*args, **more))
    monkeypatch.setattr(Prefixes, "follow", lambda *args: looks.append("prefix") or follows(*args))
    assert queue.dispatch(0) == []
    assert looks == ([] if obstacle == "following" else ["prefix", "plan"])
    for ticket in tickets:
        queue.withdraw(ticket)
    assert (queue.waiting, queue.dispatch(0)) == ({}, [])
