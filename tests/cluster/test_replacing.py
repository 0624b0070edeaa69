"""A model's plain workers come and go, and its weights change, while clients go on asking for it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cluster.test_membership import free_port
from coordinator.observe.watched import Scrape
from kvrelay import UnavailableError
from kvrelay_chaos.rig import wait_until
from support import CHECKED, TOLERANCE, drift, fresh_prompt, reasons


def test_requests_that_have_released_nothing_go_on_with_overwritten_weights(rig, tiny, tmp_path):
    path, new = shutil.copy(tiny(), tmp_path / "model.gguf"), tiny(seed=1)
    worker = rig.worker(path, "both", ctx=1024, slots=1)
    coordinator = rig.coordinator(http="127.0.0.1:0", worker_wait=120)
    old_weights = coordinator.wait_ready().workers[0].fingerprint["weights"]
    prompts, url = [fresh_prompt(900), fresh_prompt(20)], f"http://{coordinator.options['http']}/v1/completions"
    body = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
    worker.faults.hold("slow", 2)
    with ThreadPoolExecutor() as pool:
        prefilling = pool.submit(coordinator.client.generate, prompts[0], **CHECKED)
        coordinator.wait_for(lambda status: status.workers[0].slots_busy, "a prefill")
        queued = pool.submit(coordinator.client.generate, prompts[1], n=2, **CHECKED)
        over_http = [
            pool.submit(httpx.post, url, json=body | {"stream": s}, trust_env=False, timeout=120) for s in (False, True)
        ]
        coordinator.wait_for(lambda status: status.requests == 4, "the others to queue")
        with path.open("r+b") as file:
            file.write(new.read_bytes())
        worker.faults.heal()
    for prompt, answer in zip(prompts, (prefilling.result(), queued.result()), strict=True):
        assert answer.started.weights == coordinator.client.status().workers[0].fingerprint["weights"] != old_weights
        assert (reasons(answer), drift(new, prompt, answer) < TOLERANCE) == (["model_changed"], True)
    whole, streamed = (response.result() for response in over_http)
    assert whole.json()["system_fingerprint"] == answer.started.system_fingerprint
    assert streamed.text.count('"system_fingerprint"') == streamed.text.count(answer.started.system_fingerprint) > 0


def test_an_expected_model_gets_its_first_worker_and_then_new_weights_under_load(rig, tiny):
    ports = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    flags = {"http": "127.0.0.1:0", "expect_models": ["chat", "other"], "default_model": "chat", "worker_wait": 120}
    coordinator, stop, answers = rig.coordinator(ports, **flags), threading.Event(), []
    client, url = coordinator.client, f"http://{coordinator.options['http']}"

    def metrics(model):
        scrape = Scrape(httpx.get(f"{url}/metrics", trust_env=False))
        return [scrape(f"model_{name}", model=model) for name in ("ready", "queued", "running", "pool_usage_ratio")]

    def ask_until_stopped(name):
        while not stop.is_set():
            answers.append((prompt := fresh_prompt(20), client.generate(prompt, model=name, **CHECKED)))

    def seen_weights():
        return list(dict.fromkeys(answer.started.weights for _, answer in answers))

    with ThreadPoolExecutor() as pool:
        try:
            clients = [pool.submit(ask_until_stopped, name) for name in ("chat", "chat", "gpt-4o", None)]
            wait_until(lambda: metrics("chat") == [0, 4, 0, 0], "a queue for an autoscaler to see")
            assert (metrics("other"), httpx.get(f"{url}/ready", trust_env=False).status_code) == ([0, 0, 0, 0], 200)
            options = {"alias": "chat", "ctx": 1024, "slots": 1}
            old = rig.worker(tiny(), "both", listen=ports[0], **options)
            old.faults.hold("slow", 0.005)
            wait_until(lambda: answers and all(metrics("chat")), "a full worker and a queue", 60)
            rig.worker(tiny(seed=1), "both", listen=ports[1], **options)
            coordinator.wait_ready()
            assert client.drain(old.name, grace=120) == 0
            old.drain()
            n_before = len(answers)
            wait_until(lambda: len(answers) > n_before + 8, "answers from the new weights", 60)
        finally:
            stop.set()
    for each in clients:
        each.result()
    files = dict(zip(seen_weights(), (tiny(), tiny(seed=1)), strict=True))
    for prompt, answer in answers[:4] + answers[n_before - 12 : n_before + 4]:
        assert drift(files[answer.started.weights], prompt, answer) < TOLERANCE

    impatient = rig.coordinator(ports, expect_models=["other"], worker_wait=0)
    with pytest.raises(UnavailableError, match="for other"):
        impatient.client.generate("Hi", model="other")
    wait_until(lambda: "outcome=unavailable api=grpc model=other" in impatient.log(), "the request's line")
