"""Embeddings and reranking through a coordinator: the right vectors in the right order, whichever workers give them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvrelay
from kvrelay_chaos import tiny_models
from kvrelay_coordinator.requests.kinds.pool import MAX_INPUTS, normalized, runs_of, shares_of


class Site:
    """Two workers that embed, one that reranks and one that generates."""

    def __init__(self, rig, generator):
        encoder = tiny_models.write_encoder(rig.folder / "encoder.gguf")
        self.embedders = [rig.worker(encoder, "both", alias="embedder") for _ in range(2)]
        rig.worker(tiny_models.write_encoder(rig.folder / "ranker.gguf", ranks=True), "both", alias="ranker")
        rig.worker(generator, "both", alias="generator")
        self.coordinator = rig.coordinator(worker_timeout=2)
        self.client = self.coordinator.client
        self.coordinator.wait_ready()

    def embed(self, inputs, **options):
        return np.array(self.client.embed(inputs, model="embedder", **options).vectors)

    def evaluated(self):
        return np.array([worker.evaluated_tokens for worker in self.client.status().workers[:2]])


@pytest.fixture(scope="module")
def module_site(module_rig, tiny):
    return Site(module_rig, tiny())


@pytest.fixture
def site(module_site):
    yield module_site
    module_site.coordinator.wait_idle()
    assert "Traceback" not in module_site.coordinator.log(), module_site.coordinator.log()


def texts(count, most=200):
    rng = np.random.default_rng(count)
    return ["".join(map(chr, rng.integers(97, 123, rng.integers(1, most)))) for _ in range(count)]


def test_a_large_request_is_spread_and_keeps_its_order(site):
    inputs, before = texts(900, 90), site.evaluated()
    answer = site.client.embed(inputs, model="embedder")
    assert (answer.model, answer.n_tokens) == ("embedder", sum(len(text) + 2 for text in inputs))
    site.coordinator.wait_for(lambda _: sum(site.evaluated() - before) == answer.n_tokens, "each input, once")
    assert min(site.evaluated() - before) > answer.n_tokens / 5
    for index in (0, 1, 224, 450, 451, 899):
        np.testing.assert_allclose(answer.vectors[index], site.embed(inputs[index])[0], atol=2e-3)
    assert np.abs(np.subtract(answer.vectors[0], answer.vectors[1])).max() > 0.02


def test_dimensions_are_cut_before_the_vector_is_normalized(site):
    (raw,), (short,) = site.embed("some text", normalize=-1), site.embed("some text", dimensions=8)
    np.testing.assert_allclose(short, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-5)


def test_scores_follow_their_documents(site):
    documents = texts(40)
    ranking = site.client.rerank("a query", documents, model="ranker")
    backwards = site.client.rerank("a query", documents[::-1], model="ranker")
    np.testing.assert_allclose(ranking.scores, backwards.scores[::-1], atol=2e-3)
    assert np.ptp(ranking.scores) > 0.02
    # A pair has [CLS], the query's six letters and [SEP] before its document.
    assert ranking.n_tokens == sum(8 + len(text) for text in documents)


@pytest.mark.parametrize(
    ("ask", "field", "words"),
    [
        (lambda c: c.generate("a", model="embedder"), "model", "gives embeddings, and cannot generate"),
        (lambda c: c.generate("a", model="ranker"), "model", "ranks documents, and cannot generate"),
        (lambda c: c.embed("a", model="generator"), "model", "generates text, and gives no embeddings"),
        (lambda c: c.embed("a", model="ranker"), "model", "gives no embeddings"),
        (lambda c: c.rerank("a", ["b"], model="embedder"), "model", "cannot rerank"),
        (lambda c: c.rerank("a", [], model="ranker"), "documents", "1 to 16384"),
        (lambda c: c.embed(["a"] * (MAX_INPUTS + 1), model="embedder"), "inputs", "1 to 16384"),
        (lambda c: c.embed("a", model="embedder", dimensions=65), "dimensions", "from 1 to 64"),
        (lambda c: c.embed("a", model="embedder", dimensions=0), "dimensions", "from 1 to 64"),
        (lambda c: c.embed("a", model="embedder", normalize=-2), "normalize", "-1 or more"),
        (lambda c: c.embed([[5], [9999]], model="embedder"), "inputs[1]", "out of range"),
        (lambda c: c.embed(["a" * 90] * 900 + ["a " * 600] * 900, model="embedder"), "inputs[900]", "900"),
        (lambda c: c.rerank("a", ["b", "c " * 600], model="ranker"), "documents[1]", "512"),
    ],
)
def test_bad_input_names_its_cause(site, ask, field, words):
    with pytest.raises(kvrelay.InvalidRequestError, match=words) as caught:
        ask(site.client)
    assert caught.value.field == field


@pytest.mark.optin
def test_one_name_may_both_generate_and_embed(rig, tiny):
    rig.worker(tiny(), "both")
    rig.worker(tiny(), "both", embedding=True, pooling="last")
    coordinator = rig.coordinator()
    assert len({worker.model for worker in coordinator.wait_ready().workers}) == 1
    assert len(coordinator.client.embed(["a", "b"]).vectors) == 2
    assert len(coordinator.client.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2


def test_the_inputs_of_a_lost_worker_go_to_another(site):
    inputs = texts(1500, 90)
    calm, before = site.embed(inputs), site.client.status().fallbacks.get("decode_lost", 0)
    site.coordinator.wait_idle()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(site.embed, inputs)
        site.coordinator.wait_for(lambda status: status.running > 2 or asking.done(), "its jobs")
        site.embedders[0].kill()
        np.testing.assert_allclose(asking.result(), calm, atol=2e-3)
    assert site.client.status().fallbacks["decode_lost"] > before


@pytest.mark.parametrize(
    ("norm", "expected"),
    [(-1, [3, -4]), (0, [24570, -32760]), (1, [3 / 7, -4 / 7]), (2, [0.6, -0.8]), (2**31 - 1, [0.75, -1])],
)
def test_norms(norm, expected):
    np.testing.assert_allclose(normalized(np.array([3, -4], np.float32), norm), expected, rtol=1e-6)
    assert not normalized(np.zeros(2, np.float32), norm).any()


def test_every_input_is_in_one_run_and_one_share():
    assert runs_of([2, 3, 9, 1, 4, 1], 5, 10) == [range(10, 12), range(12, 13), range(13, 15), range(15, 16)]
    assert shares_of([1, 1, 1, 1, 4], 2) == [range(4), range(4, 5)]
    assert shares_of([7], 4) == [range(1)]
