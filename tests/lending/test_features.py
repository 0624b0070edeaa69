"""A worker's other abilities, with its layers on lenders. Several of them have more than one context there."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvrelay
from commandline import make_certs
from kvrelay_chaos import tiny_models
from support import CHECKED, Pair, fresh_prompt, reasons

pytestmark = pytest.mark.optin


@pytest.mark.parametrize(
    "family, flags",
    [
        ("llama", {"exact": True}),
        ("llama", {"speculate": "draft:MODEL", "draft_min": 3}),
        ("qwen35", {"speculate": "mtp", "draft_min": 2}),
    ],
)
def test_several_contexts_share_the_lenders(lend, rig, tiny, family, flags):
    model = tiny(family, mtp=family == "qwen35")
    if "speculate" in flags:
        flags = flags | {"speculate": flags["speculate"].replace("MODEL", str(model))}
    worker = rig.worker(model, "both", rpc=[lend().address, lend().address], slots=3, ctx=6144, **flags)
    pair = Pair(model, worker, worker, rig.coordinator())
    pair.coordinator.wait_ready()
    prompts = [fresh_prompt(n_tokens) for n_tokens in (5, 300, 1100, 40, 700, 1500)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: pair.checked(prompt, max_tokens=60), prompts))
    assert [reasons(answer) for answer in answers] == [[]] * len(prompts)
    assert all(answer.trace.drafted for answer in answers) == ("speculate" in flags)


def test_a_rotating_window_gives_the_tokens_of_a_worker_without_lenders(lend, rig, tiny):
    workers = [rig.worker(tiny(), "both", rpc=rpc) for rpc in ([lend().address, lend().address], [])]
    coordinator, prompt = rig.coordinator(), fresh_prompt(100)
    coordinator.wait_ready()
    options = {**CHECKED, "max_tokens": 400, "logprobs": 1, "window": 128, "keep": 8}
    pooled, plain = (coordinator.client.generate(prompt, decode_worker=each.name, **options) for each in workers)
    assert (pooled.tokens, reasons(pooled)) == (plain.tokens, [])


def test_embeddings_are_those_of_a_worker_without_lenders(lend, rig, tmp_path):
    model = tiny_models.write_encoder(tmp_path / "encoder.gguf")
    for alias, rpc in (("pooled", [lend().address]), ("plain", [])):
        rig.worker(model, "both", alias=alias, rpc=rpc)
    coordinator = rig.coordinator()
    assert [worker.backend for worker in coordinator.wait_ready().workers] == ["RPC0", "CPU"]
    pooled, plain = (
        coordinator.client.embed(["the tide", "turns"], model=name).vectors for name in ("pooled", "plain")
    )
    np.testing.assert_allclose(pooled, plain, atol=1e-4)


def test_up_borrows_from_a_lender_that_has_a_certificate_of_its_own(lend, tiny, tmp_path):
    certs = make_certs(tmp_path / "certs", "gpu1", "gpu2")
    lender = lend(tls_dir=str(certs / "gpu2"))
    with kvrelay.LocalCluster(tiny(), rpc=lender.address, threads=1, tls_dir=str(certs / "gpu1")) as cluster:
        assert len(cluster.client.generate("ab", max_tokens=4, ignore_eos=True).tokens) == 4
        (worker,) = cluster.client.status().workers
        assert [each.address for each in worker.lenders] == [lender.address]
