"""Which workers a prompt is sent to, in a fleet that still has workers whose tokenizer can crash them."""

import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.config import CoordinatorConfig
from kvrelay_coordinator.core.cluster.catalog import Binding, Catalog
from kvrelay_coordinator.core.cluster.directory import Directory
from kvrelay_coordinator.fleet.fleet import WorkerLostError
from kvrelay_coordinator.fleet.supply import Supply
from kvrelay_coordinator.requests.preparer import Preparer

BINDING = Binding("model", "weights", 4096, 100)
KILLER = "a" * 30_000


class Worker:
    """Its own view, connection and stub. An old one dies of a prompt that starts with "a"."""

    model, weights, role, slots_taken = "model", "weights", "both", 0

    def __init__(self, address, *, current=False):
        self.address, self.stub, self.ready, self.current = address, self, True, current
        self.report = wpb.WatchResponse(features=[wpb.FEATURE_FULL_PROMPTS] if current else [])

    def Prepare(self, request):
        return request

    async def ask(self, request):
        if request.prompt.text.startswith("a") and not self.current:
            self.ready = False
            raise WorkerLostError("Socket closed")
        return wpb.PrepareResponse(tokens=[7])


def preparer_for(workers):
    fleet = SimpleNamespace(views=workers, connections={worker.address: worker for worker in workers})
    fleet.supply = Supply({}, [], Directory([]), Catalog([]))
    preparer = Preparer(CoordinatorConfig(), fleet)
    return lambda **fields: asyncio.run(preparer.prepare(BINDING, wpb.PrepareRequest(**fields))).response.tokens


@pytest.mark.parametrize(
    ("text", "most_lost"), [(KILLER, 1), ("a poison of a kind that nobody knows", 2)], ids=range(2)
)
def test_a_prompt_that_ends_workers_goes_no_further_even_if_sent_again(text, most_lost):
    workers = [Worker(str(index)) for index in range(4)]
    prepare = preparer_for(workers)
    for _ in range(3):
        with pytest.raises(InvalidRequestError, match="was lost while it read this prompt"):
            prepare(prompt={"text": text})
    assert sum(not worker.ready for worker in workers) == most_lost
    assert prepare(prompt={"text": "Hello"}) == [7]


def test_a_worker_that_survives_any_prompt_is_asked_first():
    workers = [Worker("old"), Worker("new", current=True), Worker("older")]
    prepare = preparer_for(workers)
    assert [prepare(prompt={"text": KILLER}) for _ in range(10)] == [[7]] * 10
    assert all(worker.ready for worker in workers)


def test_what_an_old_worker_would_ignore_is_refused():
    with pytest.raises(InvalidRequestError, match="too old") as caught:
        preparer_for([Worker("old")])(prompt={"chat": {"add_generation_prompt": False}})
    assert caught.value.field == "add_generation_prompt"
