"""`kvrelay up --models-dir` with room for one model, as its clients meet it."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import kvrelay
from hosting import put
from kvrelay_chaos.rig import wait_until
from support import CHECKED, TOLERANCE, drift, fresh_prompt, read_tokens


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("ab"):
        shutil.copyfile(tiny(seed=seed), folder / f"{name}.gguf")
    (folder / "b.toml").write_text("alias = 'bee'\nslots = 1")
    return folder


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, models):
    flags = {"turn": 0.5, "ctx": 32768, "threads": 1, "cache_dir": tmp_path_factory.mktemp("cache"), "api_key": "k"}
    with kvrelay.LocalCluster(models_dir=models, models_max=1, **flags) as cluster:
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


@contextmanager
def under_load(cluster, names):
    """A client for each name, which asks without a pause. Gives a list of (name, prompt, answer). Errors are raised."""
    answers, stop = [], threading.Event()

    def keep_asking(name):
        while not stop.is_set():
            prompt = fresh_prompt(20)
            answers.append((name, prompt, cluster.client.generate(prompt, model=name, **CHECKED)))

    with ThreadPoolExecutor(len(names)) as pool:
        clients = [pool.submit(keep_asking, name) for name in names]
        try:
            yield answers
        finally:
            stop.set()
            for client in clients:
                client.result()


def test_a_models_disk_cache_survives_a_swap(cluster, tiny):
    prompt = fresh_prompt(600)
    assert cluster.client.generate(prompt, model="a", max_tokens=1).trace.cached_tokens == 0
    other = cluster.client.generate(prompt, model="bee", **CHECKED)
    assert [worker.slots for worker in cluster.client.status().workers if worker.healthy] == [1]
    again = cluster.client.generate(prompt, model="a", **CHECKED)
    assert (other.trace.cached_tokens, again.trace.cached_tokens >= 512) == (0, True)
    assert max(drift(tiny(seed=1), prompt, other), drift(tiny(seed=0), prompt, again)) < TOLERANCE


def test_a_stream_is_not_cut_for_another_model(cluster):
    with ThreadPoolExecutor(1) as pool:
        with cluster.client.stream(fresh_prompt(20), model="a", max_tokens=30_000, ignore_eos=True) as stream:
            next(stream)
            before = len(cluster.logs())
            waiting = pool.submit(cluster.client.generate, "hello", model="b", max_tokens=1)
            while "unloading a" not in cluster.logs()[before:]:
                read_tokens(stream, 50)
            read_tokens(stream, 1000)
            assert "unloaded a" not in cluster.logs()[before:]
        assert len(waiting.result().tokens) == 1


def test_two_busy_models_take_turns(cluster, tiny):
    def turns():
        names = [name for name, *_ in answers]
        return 1 + sum(one != other for one, other in itertools.pairwise(names))

    with under_load(cluster, "aabb") as answers:
        wait_until(lambda: turns() >= 4, "each model's second turn", 120)
    assert len(answers) > 2 * turns()
    for name, prompt, answer in answers[:: len(answers) // 20 + 1]:
        assert drift(tiny(seed="ab".index(name)), prompt, answer) < TOLERANCE


def test_weights_are_replaced_under_load_with_no_failed_request(cluster, models, tiny):
    def weights():
        return list(dict.fromkeys(answer.started.weights for *_, answer in answers))

    with under_load(cluster, "aaa") as answers:
        wait_until(lambda: answers, "an answer", 60)
        put(tiny(seed=2), models / "a.gguf")
        wait_until(lambda: len(weights()) == 2, "an answer from the new weights", 60)
    files = dict(zip(weights(), (tiny(seed=0), tiny(seed=2)), strict=True))
    for _, prompt, answer in answers[-20:]:
        assert drift(files[answer.started.weights], prompt, answer) < TOLERANCE
