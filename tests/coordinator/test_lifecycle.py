"""A real Relay and Fleet in this process, over gRPC to a worker that goes only as far as each test lets it."""

import asyncio
import gc
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import grpc
import pytest

from kvrelay._credentials import Credentials
from kvrelay.errors import KvrelayError, OverloadedError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_cli.simulation import Machine, report_of
from kvrelay_common.network import Listener
from kvrelay_common.process import cancel
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.lifecycle.timeline import PHASES
from kvrelay_coordinator.fleet.fleet import Fleet
from kvrelay_coordinator.requests.job import Job, Request
from kvrelay_coordinator.requests.relay import Relay

PAUSE_S = 0.05


class Worker(WorkerServiceServicer):
    """It has one slot. Each attempt follows the next of `script`: its steps, and then silence."""

    def __init__(self, script):
        self.script, self.state, self.stalled = list(script), "ready", asyncio.Event()

    async def Watch(self, request, context):
        while True:
            report = report_of(Machine(1000, 100, slots=1), "w", "both")
            report.status.state = self.state
            yield report
            await asyncio.sleep(0.01)

    async def Prepare(self, request, context):
        if request.prompt.text == "stall":
            await self.stall()
        if request.prompt.text == "refuse":
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")
        return wpb.PrepareResponse(tokens=[1, 2, 3])

    async def Spell(self, request, context):
        return wpb.SpellResponse(tokens=[wpb.Token(id=token, piece=b"a") for token in request.tokens])

    async def Decode(self, commands, context):
        await anext(aiter(commands))
        for step in (steps := self.script.pop(0).split()):
            await asyncio.sleep(PAUSE_S)
            if step == "grant":
                yield wpb.DecodeResponse(grant=wpb.Grant(lease=b"lease"))
            elif step in ("token", "last"):
                yield wpb.DecodeResponse(tokens=wpb.Tokens(tokens=[wpb.Token(id=1, piece=b"a", end=step == "last")]))
            elif step == "refuse":
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")
            else:
                yield wpb.DecodeResponse(fault=wpb.Fault(reason=step, detail="its words"))
                return
        if "last" not in steps:
            await self.stall()

    async def stall(self):
        await asyncio.sleep(PAUSE_S)
        self.stalled.set()
        await asyncio.Event().wait()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(*script, state="ready", **settings):
    worker, listener = Worker(script), Listener("127.0.0.1:0", [])
    fleet = Fleet(30, Credentials(), expect_models=settings.get("expect_models", ()))
    worker.state = state
    add_WorkerServiceServicer_to_server(worker, listener.server)
    await listener.server.start()
    relay = Relay(CoordinatorConfig(**settings), fleet)
    try:
        fleet.set_members("test", [listener.address])
        await until(lambda: fleet.views[0].state == state)
        yield relay, worker
    finally:
        await relay.close()
        await fleet.close()
        await listener.server.stop(None)


def request(text="a", **fields):
    return pb.GenerateRequest(prompts=[pb.Prompt(text=text)], **fields)


async def ask(relay, asked):
    """Does what a front does, and returns the last event."""
    with suppress(KvrelayError), relay.observer.watch("grpc", ()) as record:
        async with relay.generate(asked, record) as generation:
            return [event async for event in generation][-1]


def check_phases(row, last):
    assert sum(row[f"{phase}_ms"] for phase in PHASES) == pytest.approx(row["total_ms"], abs=0.31)
    (lane,) = row["lanes"]
    assert [span[2] for span in lane] == [0, *(span[3] for span in lane[:-1])]
    assert (lane[-1][0], lane[-1][3]) == (last, pytest.approx(row["total_ms"], abs=0.1))
    assert row[f"{last}_ms"] > 0


@pytest.mark.parametrize(
    ("text", "script", "phase"),
    [
        ("stall", [], "tokenize"),
        ("a", [""], "queue"),
        ("a", ["grant"], "prefill"),
        ("a", ["grant token"], "decode"),
        ("a", ["grant token engine_failed", "grant"], "prefill"),
    ],
)
def test_the_phases_of_a_running_and_a_cancelled_request_add_up(text, script, phase):
    async def run():
        async with serving(*script) as (relay, worker):
            asking = asyncio.create_task(ask(relay, request(text)))
            await worker.stalled.wait()
            await until(lambda: relay.live_view()["requests"][0]["lanes"][0][-1][0] == phase)
            (running,) = relay.live_view()["requests"]
            await cancel(asking)
            return running, *relay.live_view()["requests"]

    running, ended = asyncio.run(run())
    assert (running["outcome"], ended["outcome"], ended["model"]) == ("", "cancelled", "simulated")
    check_phases(running, phase)
    check_phases(ended, phase)


def test_a_recovered_request_accounts_for_every_attempt_and_names_the_cause():
    async def run():
        async with serving("grant token engine_failed", "grant last") as (relay, _):
            return (await ask(relay, request())).delta.trace, *relay.live_view()["requests"]

    trace, row = asyncio.run(run())
    assert sum(getattr(trace, f"{phase}_ms") for phase in PHASES) == pytest.approx(trace.total_ms)
    check_phases(row, "decode")
    assert [span[0] for span in row["lanes"][0]] == ["tokenize", *["queue", "prefill", "decode"] * 2]
    (fallback,) = row["fallback_details"]
    assert (row["workers"], fallback["worker"], fallback["reason"]) == (["w"], "w", "engine_failed")
    assert fallback["detail"] == "its words"


def test_a_wait_for_a_worker_is_queue_time_and_its_503_has_the_model():
    async def run():
        async with serving(state="draining", worker_wait=0.1) as (relay, _):
            await ask(relay, request(model="the client's words"))
            return relay.live_view()["requests"][0]

    row = asyncio.run(run())
    assert (row["outcome"], row["model"]) == ("unavailable", "simulated")
    check_phases(row, "queue")


@pytest.mark.parametrize(("grace_s", "outcome"), [(0, "unavailable"), (60, "cancelled")])
def test_a_shutdown_is_not_the_clients_doing(grace_s, outcome):
    async def run():
        async with serving("grant") as (relay, worker):
            asking = asyncio.create_task(ask(relay, request()))
            await worker.stalled.wait()
            relay.stopping(grace_s)
            await cancel(asking)
            return relay.live_view()["requests"][0]["outcome"]

    assert asyncio.run(run()) == outcome


def test_the_queues_bound_counts_choices_and_resumed_streams():
    resumed = request(resume={"started": {"request_id": "r", "model": "simulated", "weights": "simulated"}})

    async def run():
        async with serving("grant", max_queue=4) as (relay, _), AsyncExitStack() as stack:

            async def admitted(asked):
                record = stack.enter_context(relay.observer.watch("grpc", ()))
                with suppress(OverloadedError):
                    return bool(await stack.enter_async_context(relay.generate(asked, record)))
                return False

            asked = [request(), request(n=3), request(), request(), resumed, resumed]
            return [await admitted(each) for each in asked], relay.status().queued

    # Beyond the bound there is room for as many resumed streams as the fleet has slots.
    assert asyncio.run(run()) == ([True, True, True, False, True, False], 5)


@pytest.mark.parametrize(
    ("text", "script", "fields"),
    [
        ("refuse", [], {}),
        ("stall", [], {}),
        ("a", [], {"window": {"size": 3}}),
        ("a", ["refuse"], {}),
        ("a", ["grant grammar_failed"], {}),
        ("a", ["grant token"], {"n": 3}),
        ("a", ["grant token engine_failed", "grant last"], {}),
    ],
)
def test_an_ended_request_is_freed_without_the_cycle_collector(text, script, fields):
    def kept():
        return [each for each in gc.get_objects() if isinstance(each, Request | Job)]

    async def run():
        async with serving(*script) as (relay, worker):
            tasks = [asyncio.create_task(ask(relay, request(text, **fields)))]
            await until(lambda: tasks[0].done() or worker.stalled.is_set())
            await cancel(tasks.pop())
            deadline_s = time.monotonic() + 5
            while kept() and time.monotonic() < deadline_s:  # noqa: ASYNC110
                await asyncio.sleep(PAUSE_S)
            return len(kept())

    gc.collect()
    gc.freeze()  # what is there already need not be searched
    gc.disable()
    try:
        assert asyncio.run(run()) == 0
    finally:
        gc.enable()
        gc.unfreeze()


def test_requests_that_wait_for_their_model_do_not_shut_out_another():
    async def run():
        async with serving("grant last", max_queue=1, expect_models=["absent"]) as (relay, _):
            waiting = [asyncio.create_task(ask(relay, request(model="absent"))) for _ in range(3)]
            await until(waiting[-1].done)
            await ask(relay, request(model="simulated"))
            await cancel(*waiting)
            return [(row["model"], row["outcome"]) for row in relay.live_view()["requests"][:2]]

    assert asyncio.run(run()) == [("absent", "overloaded"), ("simulated", "ok")]


@pytest.mark.parametrize(
    ("rebind", "delivered", "outcome"), [(True, [], "ok"), (True, [1], "unavailable"), (False, [], "unavailable")]
)
def test_a_resumed_stream_takes_other_weights_only_if_it_has_had_nothing_and_asks_to(rebind, delivered, outcome):
    async def run():
        async with serving("grant last", worker_wait=0) as (relay, _):
            started = pb.Started(request_id="r", model="simulated", weights="gone", prompts_digest="another")
            await ask(relay, request(rebind=rebind, resume={"started": started, "delivered": {0: {"ids": delivered}}}))
            return relay.live_view()["requests"][0]["outcome"]

    assert asyncio.run(run()) == outcome
