"""Placement's hard rules, on random fleets of 1 to 200 workers. They are restated here from the workers' reports."""

import random
from collections import Counter

import pytest

from coordinator.core.fleets import CPU, demand, run_streams
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_cli.simulation import report_of
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.core.lifecycle.history import History
from kvrelay_coordinator.core.lifecycle.plan import Plan
from kvrelay_coordinator.core.placement.planner import NoRoom, NoWorker, Planner
from kvrelay_coordinator.core.placement.policies import POLICIES
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.core.placement.tickets import Order, Ticket

FEATURE = wpb.FEATURE_FULL_SAMPLING
FLEETS = 120


def random_fleet(rng):
    directory = Directory([f"w{index}" for index in range(rng.choice([1, 2, 3, 5, 21, 40, rng.randint(1, 200)]))])
    # Each trait is absent, rare, common or everywhere.
    traits = ("prefill", "both", "pinned", "capped", "projector", "large", "feature")
    share = {trait: rng.choice([0, 0.05, 0.5, 1]) for trait in traits}
    share |= {trait: rng.choice([0, 0, 0.2]) for trait in ("down", "other_model", "other_flags")}

    def has(trait):
        return rng.random() < share[trait]

    for view in directory.views:
        role = (
            "both" if has("both") and has("both") else "prefill" if has("prefill") and rng.random() < 0.6 else "decode"
        )
        report = report_of(CPU, view.address, role)
        report.pinned, report.max_prefill_tokens = has("pinned"), 500 if has("capped") else 0
        report.projector, report.context_tokens = "p" if has("projector") else "", 8192 if has("large") else 2048
        report.features.extend([FEATURE] if has("feature") else [])
        if has("other_model"):
            report.status.model = report.status.fingerprint["weights"] = "other"
        if has("other_flags"):
            report.status.fingerprint["type_k"] = "q8_0"
        view.update(report)
        if has("down"):
            view.lost()
    return directory


def random_demand(rng):
    projector, features = rng.choice(["", "", "", "p"]), frozenset(rng.choice([[], [], [], [FEATURE]]))
    return demand(rng.choice([20, 300, 1500, 3000]), rng.randrange(1 << 20), projector=projector, features=features)


class Rules:
    """For a healthy fleet with empty caches."""

    def __init__(self, directory, wanted, route):
        self.n_prompt, self.route = wanted.prompt.n_tokens, route
        fitting = [w for w in directory.views if w.ready and w.model == "simulated"]
        fitting = [w for w in fitting if self.n_prompt <= w.report.context_tokens]
        self.decoders = [w for w in fitting if wanted.features <= set(w.report.features)]
        self.prefills = {w for w in fitting if wanted.projector in ("", w.report.projector)}
        self.senders = [w for w in self.prefills if route != "local" and self.takes(w, "prefill")]

    def takes(self, worker, role):
        return worker.role in (role, "both") or (self.route == "auto" and not worker.report.pinned)

    def within_cap(self, worker):
        return self.n_prompt <= (worker.report.max_prefill_tokens or self.n_prompt)

    def senders_to(self, decode):
        equals = (w for w in self.senders if w is not decode and w.fingerprint == decode.fingerprint)
        return equals if decode.role != "prefill" else ()

    def is_servable(self):
        return any(decode in self.prefills or any(self.senders_to(decode)) for decode in self.decoders)

    def proper_pairs(self):
        """Those that need no exception to any role or cap."""
        for decode in (w for w in self.decoders if self.takes(w, "decode")):
            yield from ((w, decode) for w in self.senders_to(decode) if self.within_cap(w))
            is_barred = decode.role == "decode" and decode.report.pinned and self.n_prompt >= 128
            if decode in self.prefills and self.within_cap(decode) and not (is_barred and self.route != "local"):
                yield decode, decode


def check(made, rules):
    prefill, decode = made.prefill, made.decode
    assert decode in rules.decoders and prefill in rules.prefills and prefill.fingerprint == decode.fingerprint
    assert not made.hands_off or prefill in rules.senders_to(decode)
    if any(rules.proper_pairs()):
        assert rules.within_cap(prefill) and rules.takes(decode, "decode")
    elif not rules.takes(decode, "decode"):
        assert made.fallback or made.reason == "only_reader"
    if decode.role == "decode" and decode.report.pinned and rules.n_prompt >= 128 and made.may_go_local:
        assert not any(map(rules.within_cap, rules.senders_to(decode)))


@pytest.mark.parametrize("route", POLICIES)
def test_no_load_and_no_sample_bends_a_rule_or_misses_room(route):
    seen = Counter()
    for seed in range(FLEETS):
        rng = random.Random(seed)
        directory = random_fleet(rng)
        planner, full_share = Planner(directory, POLICIES[route](0.25)), rng.choice([0, 0.5, 0.95, 1])
        full_role = rng.choice(["prefill", "decode", ""])
        for view in directory.views:
            is_full = view.role == full_role or rng.random() < full_share
            run_streams(view, 8 if is_full else rng.randrange(8))
        for _ in range(6):
            wanted = random_demand(rng)
            outcome, rules = planner.plan(wanted, History(), {}, 0), Rules(directory, wanted, route)
            seen[type(outcome)] += 1
            assert isinstance(outcome, NoWorker) != rules.is_servable(), seed
            if isinstance(outcome, Plan):
                check(outcome, rules)
                assert len(outcome.prefill.claims) < 8 and len(outcome.decode.claims) < 8, seed
            else:
                assert not any(len(a.claims) < 8 and len(b.claims) < 8 for a, b in rules.proper_pairs()), seed
    assert min(seen[kind] for kind in (Plan, NoRoom, NoWorker)) > 50


@pytest.mark.parametrize("route", POLICIES)
def test_the_queue_ends_every_ticket_within_the_rules_and_leaves_no_claim(route):
    for seed in range(FLEETS // 4):
        rng = random.Random(seed)
        directory = random_fleet(rng)
        queue = Queue(directory, POLICIES[route](0.25), worker_wait_s=0)
        for view in directory.views:
            run_streams(view, 7)
        tickets = [Ticket(Order(number, 0), random_demand(rng)) for number in range(30)]
        for ticket in tickets:
            queue.add(ticket, 0)
        ended, running = [], []
        while queue.waiting or running:
            for ticket, *placed in queue.dispatch(0):
                rules = Rules(directory, ticket.demand, route)
                assert bool(placed) == rules.is_servable(), seed
                ended.append(ticket)
                running += placed
                if placed:
                    check(placed[0].plan, rules)
            assert all(len(view.claims) <= 8 for view in directory.views), seed
            assert running or not queue.waiting, seed
            if running:
                queue.free(running.pop(rng.randrange(len(running))))
        assert Counter(ended) == Counter(tickets) and all(len(view.claims) == 7 for view in directory.views), seed
