"""Priorities, fair shares, parking and shedding: scripted races, and seeded runs that check what must always hold."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from coordinator.core.fleets import AUTO, CPU, demand, fleet
from kvrelay_coordinator.core.placement.queue import Park, Place, Queue
from kvrelay_coordinator.core.placement.shares import Share
from kvrelay_coordinator.core.placement.tickets import Order, Ticket


class Desk:
    """Plays the dispatcher for one queue. A parked job comes back at once, with the tokens that it has."""

    def __init__(self, *roles, pinned=False, **machine):
        roles = roles or ("both",)
        self.directory = fleet(*roles, pinned=pinned, machines=[replace(CPU, **machine)] * len(roles))
        self.queue, self.now_s, self._numbers = Queue(self.directory, AUTO, 30), 0.0, itertools.count()
        self.running, self.placed, self.parked = [], [], []

    def ask(self, n=1, n_tokens=20, **fields):
        number = next(self._numbers)
        wanted = demand(n_tokens, number, **fields)
        tickets = [Ticket(Order(number, job), wanted) for job in range(n)]
        for ticket in tickets:
            self.queue.add(ticket, self.now_s)
        return tickets[0]

    def settle(self, seconds=0.0):
        self.now_s += seconds
        while actions := self.queue.dispatch(self.now_s) or self.queue.rebalance(self.now_s):
            for action in actions:
                if isinstance(action, Place):
                    action.placement.is_interruptible = True
                    self.queue.prefilled(action.placement, whole=True)
                    self.running.append(action.placement)
                    self.placed.append(action.ticket)
                else:
                    assert isinstance(action, Park)
                    self._park(action.placement)

    def _park(self, placement):
        self.parked.append(placement)
        self.end(placement, 0)
        again = replace(placement.ticket.demand, accepted_tokens=placement.accepted_tokens)
        self.queue.add(Ticket(placement.ticket.order, again), self.now_s)

    def end(self, placement, n_tokens=100):
        placement.generated(placement.accepted_tokens + n_tokens)
        self.running.remove(placement)
        self.queue.free(placement)

    def serve(self, count, n_tokens=100):
        """Ends so many jobs, the oldest first, with no time passing."""
        for _ in range(count):
            self.settle()
            self.end(self.running[0], n_tokens)
        self.settle()

    def slots(self, name):
        return Counter(getattr(placement.ticket.demand, name) for placement in self.running)


def test_lower_priorities_go_sooner_and_equal_ones_in_their_order():
    desk = Desk(slots=1)
    tickets = [desk.ask(priority=priority) for priority in (3, -(2**31), 0, 3, 0, 2**31 - 1)]
    desk.serve(6)
    assert [tickets.index(ticket) for ticket in desk.placed] == [1, 2, 4, 0, 3, 5]


@pytest.mark.parametrize("hog", ["requests", "choices"])
def test_a_latecomer_gets_the_next_slot(hog):
    desk = Desk(slots=4)
    for _ in range(128 if hog == "requests" else 1):
        desk.ask(1 if hog == "requests" else 128, caller="batch")
    desk.serve(10)
    late = desk.ask(caller="chat" if hog == "requests" else "batch")
    desk.serve(1)
    assert desk.placed[-1] is late


def test_callers_get_equal_tokens_and_not_equal_requests():
    desk, served = Desk(slots=2), Counter()
    for caller in ["long", "short"] * 300:
        desk.ask(caller=caller)
    for _ in range(200):
        desk.settle()
        caller = desk.running[0].ticket.demand.caller
        served[caller] += 20 + 16 + (n_tokens := 564 if caller == "long" else 24)
        desk.end(desk.running[0], n_tokens)
    assert abs(served["long"] - served["short"]) <= 2 * 600


def test_time_alone_is_neither_debt_nor_credit():
    desk = Desk(slots=1)
    desk.ask(300, caller="early")
    desk.serve(100)
    desk.ask(300, caller="late")
    desk.serve(40)
    assert abs(Counter(ticket.demand.caller for ticket in desk.placed[-40:])["late"] - 20) <= 1


def test_an_interrupted_job_goes_before_its_equals():
    desk = Desk(slots=1)
    first = desk.ask()
    desk.settle()
    desk.ask(caller="other")
    desk.end(desk.running[0], 100)
    desk.queue.add(again := Ticket(first.order, first.demand), 0)
    desk.settle()
    assert desk.placed == [first, again]


def test_background_work_leaves_a_slot_so_that_a_chat_parks_nothing():
    desk = Desk(slots=8)
    desk.ask(20, priority=10)
    desk.settle()
    desk.ask()
    desk.settle()
    assert (desk.slots("priority"), desk.parked) == ({10: 7, 0: 1}, [])


def test_urgent_work_parks_the_least_urgent_with_the_least_done_which_then_goes_on():
    desk = Desk(slots=3)
    for priority in (1, 5, 5):
        desk.ask(priority=priority)
    desk.settle()
    _, behind, ahead = desk.running
    behind.generated(3)
    ahead.generated(50)
    desk.ask(priority=5)
    desk.ask()
    desk.settle()
    assert (desk.parked, desk.slots("priority")) == ([behind], {0: 1, 1: 1, 5: 1})
    desk.end(desk.running[-1])
    desk.settle()
    assert desk.placed[-1].order is behind.ticket.order


def test_a_parked_stream_returns_to_the_worker_that_has_it():
    desk = Desk("both", "both", slots=1)
    desk.ask(n_tokens=600, priority=1)
    desk.ask(n_tokens=900, priority=1)
    desk.settle()
    desk.running[0].generated(100)
    desk.running[1].advance(0)
    desk.ask()
    desk.settle()
    for placement in list(desk.running):
        desk.end(placement)
    desk.settle()
    ((parked,), (resumed,)) = desk.parked, desk.running
    assert (resumed.plan.decode.address, resumed.plan.reason) == (parked.plan.decode.address, "cached")
    assert resumed.plan.decode.address == "both-1"


def test_one_attempt_is_parked_for_a_ticket_however_long_it_takes_to_leave():
    desk = Desk(slots=2)
    desk.ask(2, priority=1)
    desk.settle()
    desk.ask()
    (park,) = desk.queue.dispatch(0)
    assert isinstance(park, Park)
    assert [desk.queue.dispatch(now_s) + desk.queue.rebalance(now_s) for now_s in (1, 5)] == [[], []]


@pytest.mark.parametrize(("n_tokens", "n_parked"), [(1500, 2), (2500, 0)])
def test_jobs_are_parked_for_cells_only_if_that_would_be_enough(n_tokens, n_parked):
    desk = Desk(cells=3000)
    for priority in (0, 1, 1, 1):
        desk.ask(n_tokens=600, priority=priority)
    desk.settle()
    large = desk.ask(n_tokens=n_tokens)
    desk.settle()
    assert (len(desk.parked), large in desk.placed) == (n_parked, bool(n_parked))


@pytest.mark.parametrize("callers", [("a", "a"), ("a", "b")])
def test_long_answers_give_up_half_their_slots_after_a_while_and_no_more(callers):
    desk = Desk(slots=8)
    desk.ask(128, caller=callers[0])
    desk.settle()
    desk.ask(128, caller=callers[1])
    desk.settle(0.5)
    assert desk.parked == []
    for _ in range(20):
        for placement in desk.running:
            placement.generated(placement.accepted_tokens + 40)
        desk.settle(1)
    assert Counter(placement.ticket.order.request for placement in desk.running) == {0: 4, 1: 4}
    assert len(desk.parked) == 4


def test_an_overdue_job_gets_a_slot_and_keeps_it_for_some_tokens():
    desk = Desk(slots=1)
    starved = desk.ask(priority=2**31 - 1)
    desk.ask(100)
    desk.serve(20)
    desk.settle(30)
    assert starved not in desk.placed
    desk.serve(1)
    assert (desk.placed[-1], desk.parked) == (starved, [])
    desk.running[0].generated(64)
    desk.settle()
    assert [placement.ticket for placement in desk.parked] == [starved]


def test_an_old_backlog_takes_one_slot_in_eight_from_urgent_work():
    desk = Desk(slots=1)
    desk.ask(100, priority=1)
    desk.now_s = 600
    desk.ask(100)
    desk.serve(79)
    assert Counter(ticket.demand.priority for ticket in desk.placed) == {0: 70, 1: 10}


def test_an_urgent_prompt_does_not_wait_for_a_less_urgent_one_with_its_prefix():
    queue = Queue(fleet("both", pinned=True), AUTO, 30)
    queue.add(Ticket(Order(0, 0), demand(2000, priority=1)), 0)
    queue.dispatch(0)
    queue.add(Ticket(Order(1, 0), demand(2000, priority=1)), 0)
    queue.add(urgent := Ticket(Order(2, 0), demand(2000)), 0)
    assert [action.ticket for action in queue.dispatch(0)] == [urgent]


def shed_by(desk, bound, **fields):
    """The requests that a newcomer sheds, or None if it is refused."""
    ticket = desk.ask(**fields)
    if (shed := desk.queue.shed_for(ticket, bound)) is None:
        desk.queue.withdraw(ticket)
        return None
    return [action.ticket.order.request for action in shed]


def test_a_full_queue_sheds_the_youngest_of_the_least_urgent_whole():
    desk = Desk()
    for n, priority in ((1, 9), (2, 9), (1, 5)):
        desk.ask(n, priority=priority)
    assert [shed_by(desk, 4, priority=priority) for priority in (9, 0, 0, 0, 5, 0, 0)] == [
        *(None, [1, 1], [], [0], None, [2], None)
    ]


def test_a_caller_that_fills_the_queue_makes_way_for_others_down_to_their_share():
    desk = Desk()
    for _ in range(6):
        desk.ask(caller="batch")
    assert [shed_by(desk, 6, caller=caller) for caller in ["batch", *["chat"] * 4]] == [None, [5], [4], [3], None]


def test_a_request_that_has_begun_is_never_shed():
    desk = Desk(slots=1)
    desk.ask(5, priority=9)
    desk.settle()
    assert (shed_by(desk, 4), len(desk.queue.waiting)) == ([], 5)
    assert shed_by(desk, 2, priority=-1) is None


@pytest.mark.parametrize("seed", range(12))
def test_under_random_traffic_order_holds_every_job_ends_and_nothing_is_left(seed):
    rng = random.Random(seed)
    desk = Desk(*rng.choice([["both"], ["prefill", "decode"], ["both"] * 3]), slots=rng.choice([1, 2, 3]))
    unfinished = set()
    for step in itertools.count():
        if step < 150 and rng.random() < 0.5:
            before = set(desk.queue.waiting)
            newcomer = desk.ask(rng.choice([1, 1, 6]), priority=rng.randint(-1, 1), caller=rng.choice("abc"))
            own = set(desk.queue.waiting) - before
            unfinished |= {ticket.order for ticket in own}
            shed = desk.queue.shed_for(newcomer, 12)
            for ticket in own if shed is None else [action.ticket for action in shed]:
                assert ticket.demand.priority >= newcomer.demand.priority and not ticket.order.has_begun
                desk.queue.withdraw(ticket)
                unfinished.remove(ticket.order)
        desk.settle(rng.choice([0, 0.3, 3]))
        if desk.queue.waiting:
            assert all(len(view.claims) == view.open_slots for view in desk.directory.views)
            most_urgent = min(ticket.demand.priority for ticket in desk.queue.waiting)
            assert all(p.priority <= most_urgent or p.accepted_tokens < p.safe_until_tokens for p in desk.running)
        assert len(desk.queue.waiting) <= 2 * 12 + 6 + 9
        for placement in list(desk.running):
            placement.generated(placement.accepted_tokens + rng.randint(1, 30))
            if placement.tokens_to_come <= 0:
                unfinished.remove(placement.ticket.order)
                desk.end(placement, 0)
        if step >= 150 and not unfinished:
            break
        assert step < 2000
    assert desk.parked and not (desk.queue.waiting or desk.queue.running or desk.queue._shares.tiers)
    assert not any(view.claims for view in desk.directory.views) and not desk.queue._shedder._unbegun


@pytest.mark.parametrize("apart", ["caller", "priority"])
def test_a_placement_reads_as_few_ranks_with_16000_waiting_as_with_160(apart, monkeypatch):
    def ranks_read(n_waiting):
        desk, wanted, reads = Desk(slots=2), demand(20), []
        for number in range(n_waiting):
            fields = {"caller": str(number // 2)} if apart == "caller" else {"priority": number // 2}
            desk.queue.add(Ticket(Order(number, 0), replace(wanted, **fields)), 0)
        with monkeypatch.context() as patch:
            patch.setattr(Share, "rank", property(lambda share, read=Share.rank.fget: reads.append(1) or read(share)))
            desk.serve(20)
        return len(reads)

    assert 0 < ranks_read(16_000) == ranks_read(160)
