"""No prompt ends a worker or holds up another request, and one that cannot fit is refused without being tokenized."""

import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from kvrelay import ContextLengthError, DeadlineExceededError, InvalidRequestError
from kvrelay_chaos.rig import wait_until
from kvrelay_chaos.tiny_models import CHAT_TEMPLATE, FIRST_BYTE
from worker.prompts.rewriting import as_tekken, rewritten
from worker.prompts.support import user

CONTEXT = 1024
ENDLESS = "{% for _ in range(spin | default(0)) %}{% for _ in range(spin) %}{% endfor %}{% endfor %}"
GREEDY = "{% if hoard %}{{ 'x'.ljust(hoard) | length }}{% endif %}"


@pytest.fixture(scope="module")
def cluster(module_rig, tiny):
    model = rewritten(tiny(), module_rig.folder / "tekken.gguf", as_tekken(tiny()))
    worker = module_rig.worker(model, "both", ctx=CONTEXT, chat_template=ENDLESS + GREEDY + CHAT_TEMPLATE)
    coordinator = module_rig.coordinator()
    coordinator.wait_ready()
    return SimpleNamespace(worker=worker, model=model, coordinator=coordinator)


@pytest.fixture
def client(cluster):
    yield cluster.coordinator.client
    assert cluster.worker.alive
    assert cluster.coordinator.client.generate(messages=[user("Hi")], max_tokens=2, ignore_eos=True).tokens
    assert "Traceback" not in cluster.worker.log()


def descendants(cluster):
    return psutil.Process(cluster.worker.child.process.pid).children(recursive=True)


def busy_helpers(cluster):
    busy = []
    for process in descendants(cluster):
        with suppress(psutil.NoSuchProcess):
            busy += [process] if process.status() == psutil.STATUS_RUNNING else []
    return busy


@pytest.mark.parametrize("character", "a =")
def test_a_run_that_overflows_an_ordinary_stack_gets_its_tokens(client, character):
    assert client.tokenize(character * 40_000, add_special=False) == [FIRST_BYTE + ord(character)] * 40_000


def test_a_run_that_overflows_any_stack_is_a_400_once(cluster, client):
    before = cluster.worker.log().count("a helper process ended")
    with pytest.raises(InvalidRequestError, match="overflows the stack"):
        client.tokenize("a" * 1_500_000)
    assert cluster.worker.log().count("a helper process ended") == before + 1


@pytest.mark.parametrize("unit", ["a", "Some words. "])
def test_what_cannot_fit_is_refused_with_its_numbers(client, unit):
    text = unit * (6_000_000 // len(unit))
    for prompt in ({"prompt": text}, {"messages": [user(text)]}):
        with pytest.raises(ContextLengthError, match="has about") as caught:
            client.generate(**prompt)
        assert caught.value.prompt_tokens == pytest.approx(len(text), rel=0.01)
        assert caught.value.context_tokens == CONTEXT


def test_a_prompt_that_is_a_little_too_long_is_counted_exactly(client):
    messages = [user("Some words. " * 2000)]
    with pytest.raises(ContextLengthError) as caught:
        client.generate(messages=messages)
    assert caught.value.prompt_tokens == len(client.tokenize(messages=messages))


def test_a_window_takes_a_prompt_far_above_the_context(client):
    answer = client.generate("Some words. " * 25_000, window=64, keep=0, max_tokens=1)
    assert answer.trace.dropped_tokens > 290_000


def test_a_template_cannot_take_all_memory(client):
    with pytest.raises(InvalidRequestError, match="MemoryError"):
        client.tokenize(messages=[user("Hi")], chat_template_kwargs={"hoard": 3 << 30})


def test_endless_work_holds_up_nobody_and_stops_when_its_client_leaves(cluster, client):
    with pytest.raises(DeadlineExceededError):
        client.tokenize(messages=[user("Hi")], chat_template_kwargs={"spin": 100_000}, timeout=0.5)
    wait_until(lambda: not busy_helpers(cluster), "the helper to be ended", timeout_s=3)

    errors = []

    def spin():
        try:
            client.tokenize(messages=[user("Hi")], chat_template_kwargs={"spin": 100_000}, timeout=2)
        except DeadlineExceededError as error:
            errors.append(error)

    spinner = threading.Thread(target=spin)
    spinner.start()
    wait_until(lambda: busy_helpers(cluster), "a helper to be at work")
    assert client.tokenize("a", add_special=False) == [FIRST_BYTE + ord("a")]
    assert spinner.is_alive()
    spinner.join()
    assert errors


def test_helpers_that_are_killed_are_replaced_from_the_file_that_was_loaded(cluster, client, tiny):
    rewritten(tiny(), cluster.model.with_suffix(".new"), {}).replace(cluster.model)
    processes = descendants(cluster)
    assert len(processes) >= 2
    for process in processes:
        process.kill()
    assert len(client.tokenize("xy", add_special=False)) == 1


def test_helpers_end_with_their_worker(cluster):
    """It comes last, since it ends the shared worker."""
    cluster.coordinator.client.tokenize("a")
    processes = descendants(cluster)
    assert len(processes) >= 2
    cluster.worker.kill()

    def have_ended():
        with suppress(psutil.NoSuchProcess):
            return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)

    wait_until(have_ended, "the helpers to end")
