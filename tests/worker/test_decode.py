"""The Decode call as a coordinator meets it: feeds, running ahead, parking, and prefill with no answer."""

import itertools

import grpc
import pytest

from kvrelay.v1 import operator_pb2 as opb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.operator_pb2_grpc import OperatorServiceStub
from kvrelay_chaos.rig import wait_until
from kvrelay_chaos.switchboard import Switchboard
from leases import Worker, answer_of
from support import TOLERANCE, drift, fresh_prompt, unsplit_logprobs


@pytest.fixture(scope="module")
def module_worker(module_rig, tiny):
    return Worker(module_rig.worker(tiny("qwen35"), "both", ctx=1024, slots=4))


@pytest.fixture
def worker(module_worker):
    yield module_worker
    module_worker.settle()


def open_feed(worker, name):
    feed = worker.stub.Feed(wpb.FeedRequest(feed=name), timeout=60)
    assert next(feed) == wpb.FeedResponse()
    return feed


def test_a_steps_tokens_share_a_message_and_each_stream_keeps_its_order(worker, tiny):
    feed, prompts = open_feed(worker, b"one"), [fresh_prompt(30) for _ in range(3)]
    worker.node.faults.hold("slow", 0.005)
    worker.node.faults.hold("hang", True)  # or the first answer could end before the last has begun
    leases = [worker.decode(prompt, max_tokens=40, feed=b"one", stream=at) for at, prompt in enumerate(prompts)]
    wait_until(lambda: worker.status().slots_busy == 3, "the grants")
    worker.node.faults.release("hang")
    events, tokens, widest = [[], [], []], [[], [], []], 0
    while sum(map(len, tokens)) < 120:
        message = next(feed)
        for entry in message.events:
            assert not tokens[entry.stream]
            events[entry.stream].append(entry.event.WhichOneof("event"))
        for stream, token in zip(message.streams, message.tokens, strict=True):
            tokens[stream].append(token)
        widest = max(widest, len(set(message.streams)))
    assert [lease.close() for lease in leases] == [[]] * 3
    assert (widest, events) == (3, [["grant", "progress", "progress"]] * 3)
    assert not any(token.hold_s for answer in tokens for token in answer)
    for prompt, answer in zip(prompts, tokens, strict=True):
        assert drift(tiny("qwen35"), prompt, answer_of(answer)) < TOLERANCE
    feed.cancel()


def test_a_feed_takes_its_calls_along_and_an_unknown_one_is_not_used(worker):
    feed = open_feed(worker, b"two")
    with pytest.raises(grpc.RpcError, match="name of its own"):
        open_feed(worker, b"two")
    lease = worker.decode(fresh_prompt(10), feed=b"two", max_tokens=1)
    next(feed)
    feed.cancel()
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        next(lease.call)
    lease = worker.decode(fresh_prompt(10), feed=b"two", max_tokens=3)
    assert len(lease.read_tokens(3)) == 3
    lease.close()


def test_a_drain_asks_the_streams_that_can_move_to_leave_and_ends_the_others(worker):
    worker.node.faults.hold("slow", 0.005)
    movable, other = worker.decode(fresh_prompt(10), movable=True), worker.decode(fresh_prompt(10))
    for lease in (movable, other):
        lease.read_tokens(2)
    operator = OperatorServiceStub(grpc.insecure_channel(worker.node.address))
    drain = operator.Drain.future(opb.DrainRequest(), timeout=30)
    assert movable.until("leave").reason == "draining"
    movable.read_tokens(len(movable.tokens) + 5)
    assert next(event for event in other.call if not event.HasField("tokens")).fault.reason == "draining"
    for lease in (movable, other):
        lease.close()
    assert drain.result().moved == 2
    operator.Undrain(opb.UndrainRequest())


def test_with_no_tokens_asked_for_the_prompt_is_cached(worker):
    prompt = fresh_prompt(300)
    lease = worker.decode(prompt, max_tokens=0)
    assert (lease.until("committed").cached_tokens, lease.tokens, lease.close()) == (300, [], [])
    lease = worker.decode(prompt, max_tokens=1)
    assert lease.until("progress").cached_tokens == 300
    lease.close()


def test_a_prompt_is_scored_before_its_answer(worker, tiny):
    prompt = fresh_prompt(300)
    lease, scored = worker.decode(prompt, max_tokens=5, prompt_logprobs=0), []
    while len(scored) < len(prompt):
        scored += [entry.chosen.logprob for entry in lease.until("prompt_logprobs").tokens]
    assert lease.tokens == []
    rows = unsplit_logprobs(tiny("qwen35"), prompt[:1], prompt[1:])
    assert scored[1:] == pytest.approx([row[token] for row, token in zip(rows, prompt[1:], strict=True)], abs=TOLERANCE)
    assert drift(tiny("qwen35"), prompt, answer_of(lease.read_tokens(5))) < TOLERANCE
    lease.close()


def test_an_answers_pages_are_cached_while_it_runs(worker):
    prompt = fresh_prompt(250)
    worker.node.faults.hold("slow", 0.005)
    lease = worker.decode(prompt, max_tokens=250)
    longer = [*prompt, *(token.id for token in lease.read_tokens(10))]

    def held_pages():
        other = worker.decode(longer, local=False)
        grant = other.until("grant")
        other.close()
        return grant.held_pages

    assert wait_until(held_pages, "the filled page") == 1
    assert worker.status().slots_busy == 1
    lease.close()


def test_the_less_urgent_stream_is_preempted_and_parked(worker, tiny):
    prompt = fresh_prompt(440)
    worker.node.faults.hold("slow", 0.05)  # after 80 tokens the pool would have no room to admit the other
    older = worker.decode(prompt, {"priority": 1})
    older.read_tokens(1)
    urgent = worker.decode(fresh_prompt(440), max_tokens=200)
    urgent.until("grant")
    worker.node.faults.release("slow")
    while not (event := next(older.call)).HasField("fault"):
        older.tokens += event.tokens.tokens
    assert event.fault.reason == "preempted"
    older.close()
    urgent.close()
    worker.settle()
    resumed = worker.decode(prompt, accepted=[token.id for token in older.tokens])
    resumed.until("progress")
    progress = resumed.until("progress")
    assert (progress.evaluated_tokens, progress.replayed_tokens) == (0, 1)  # the step that its last token needed anyway
    assert drift(tiny("qwen35"), prompt, answer_of([*older.tokens, *resumed.read_tokens(10)])) < TOLERANCE
    resumed.close()


def test_streams_run_ahead_of_a_chunk_that_is_longer_than_their_gap(rig, tiny):
    Switchboard(rig.folder / "both-0").hold("slow_tokens", 0.002)  # before it takes its first times
    worker = Worker(rig.worker(tiny(), "both", ctx=4096))
    stream = worker.decode(fresh_prompt(10), {"max_gap_s": 0.06, "max_hold_s": 5}, logprobs=None, max_tokens=3000)
    stream.read_tokens(5)
    prompt, evaluated = worker.decode(fresh_prompt(512), max_tokens=1), [0]
    while evaluated[-1] < 512:
        evaluated += filter(None, [prompt.until("progress").evaluated_tokens])
    assert min(after - before for before, after in itertools.pairwise(evaluated)) >= 64
    prompt.close()
    holds = [token.hold_s for event in stream.close() for token in event.tokens.tokens]
    assert not any(token.hold_s for token in stream.tokens)
    assert 0 < max(holds) <= 5
