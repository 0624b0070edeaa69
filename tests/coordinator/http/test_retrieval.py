"""Embeddings, reranking and infill: the routes for models that are not a chat's."""

import numpy as np
import openai
import pytest

import kvrelay
from kvrelay_chaos import tiny_models
from support import text_tokens
from worker.prompts.rewriting import rewritten

TEXTS = ["A cat", "Rivers of Peru", "x" * 60]
CLS, SEP = 2, 3
PRE, SUF, MID = range(tiny_models.FIRST_BYTE + 1, tiny_models.FIRST_BYTE + 4)


@pytest.fixture(scope="module")
def module_front(module_rig, tiny, front_of):
    folder = module_rig.folder
    encoder = tiny_models.write_encoder(folder / "encoder.gguf")
    keys = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in (("pre", PRE), ("suf", SUF), ("mid", MID))}
    module_rig.worker(encoder, "both", alias="embedder")
    module_rig.worker(encoder, "both", alias="unpooled", pooling="none")
    module_rig.worker(tiny_models.write_encoder(folder / "ranker.gguf", ranks=True), "both", alias="ranker")
    module_rig.worker(rewritten(tiny(), folder / "coder.gguf", keys), "both", alias="coder", ctx=4096)
    coordinator = module_rig.coordinator(http="127.0.0.1:0")
    coordinator.wait_ready()
    return front_of(coordinator)


@pytest.fixture
def front(module_front):
    yield module_front
    module_front.coordinator.wait_idle()
    assert "Traceback" not in module_front.coordinator.log()


def post(front, path, **body):
    response = front.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("base", ["", "/v1"])
@pytest.mark.parametrize("encoding", ["float", openai.omit])  # the package itself asks for base64, and decodes it
def test_openais_client_gets_the_vectors_of_grpc(front, base, encoding):
    expected = front.coordinator.client.embed(TEXTS, model="embedder", dimensions=8)
    client = front.openai.copy(base_url=f"http://{front.address}{base}")
    answer = client.embeddings.create(model="embedder", input=TEXTS, dimensions=8, encoding_format=encoding)
    assert ([entry.index for entry in answer.data], answer.usage.prompt_tokens) == ([0, 1, 2], expected.n_tokens)
    np.testing.assert_allclose([entry.embedding for entry in answer.data], expected.vectors, atol=1e-6)


def test_llama_servers_form_has_a_row_for_each_vector(front):
    ids = [CLS, *front.coordinator.client.tokenize("ab", model="embedder", add_special=False), SEP]
    as_text, as_ids = post(front, "/embedding", model="embedder", content=["ab", ids], embd_normalize=-1)
    np.testing.assert_allclose(as_text["embedding"], as_ids["embedding"], atol=1e-3)
    (rows,) = post(front, "/embeddings", model="unpooled", content="ab")
    assert np.shape(rows["embedding"]) == (len(ids), len(as_text["embedding"][0]))


def test_rerank_sorts_in_both_forms(front):
    expected = front.coordinator.client.rerank("Peru", TEXTS, model="ranker")
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    jina = post(front, "/v1/rerank", model="ranker", query="Peru", documents=documents, top_n=2, return_documents=True)
    assert [(result["index"], result["document"]["text"]) for result in jina["results"]] == [
        (index, TEXTS[index]) for index in expected.order[:2]
    ]
    assert jina["usage"]["total_tokens"] == expected.n_tokens
    assert len(post(front, "/v1/rerank", model="ranker", query="Peru", documents=TEXTS, top_k=1)["results"]) == 1
    tei = post(front, "/reranking", model="ranker", query="Peru", texts=TEXTS)
    assert [result["score"] for result in tei] == pytest.approx(sorted(expected.scores, reverse=True))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"model": "embedder", "input": ["a", "b" * 600]}, "input[1]"),
        ("/v1/embeddings", {"model": "embedder", "input": []}, "input"),
        ("/v1/embeddings", {"model": "embedder", "input": "a", "dimensions": 9999}, "dimensions"),
        ("/v1/embeddings", {"model": "embedder", "input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"model": "unpooled", "input": "a"}, "model"),
        ("/v1/embeddings", {"model": "coder", "input": "a"}, "model"),
        ("/embedding", {"model": "embedder", "content": [[1], [99999]]}, "content[1]"),
        ("/v1/rerank", {"model": "ranker", "query": "a", "texts": ["a", "b" * 600]}, "texts[1]"),
        ("/v1/rerank", {"model": "ranker", "query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"model": "ranker", "query": {"image": "a"}, "documents": ["a"]}, "query"),
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, "model"),
    ],
)
def test_a_bad_request_names_its_field(front, path, body, param):
    response = front.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text


def test_a_suffix_makes_the_same_infill_everywhere(front):
    client, options = front.coordinator.client, {"model": "coder", "seed": 3, "max_tokens": 12, "ignore_eos": True}
    by_hand = client.generate([tiny_models.BOS, PRE, *text_tokens("f("), SUF, *text_tokens(")"), MID], **options).text
    assert client.generate(kvrelay.Infill("f(", ")"), **options).text == by_hand
    assert post(front, "/v1/completions", prompt="f(", suffix=")", **options)["choices"][0]["text"] == by_hand
    assert post(front, "/infill", input_prefix="f", prompt="(", input_suffix=")", **options)["content"] == by_hand


def test_what_llama_vim_sends_hits_the_cache(front):
    extra = [{"filename": "a.py", "text": "x = 1\n" * 120, "time": [1, 2]}]
    shared = {"model": "coder", "input_extra": extra, "cache_prompt": True, "stream": False, "t_max_prompt_ms": 500}
    blank = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    warming = {"n_predict": 0, "temperature": 0.0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert post(front, "/infill", **shared, **blank, **warming) == {}
    typed = {"input_prefix": "def f():\n", "input_suffix": "\n", "prompt": "    re", "n_indent": 4, "n_predict": 8}
    sampling = {
        "top_k": 40,
        "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_predict_ms": 1000,
        "stop": [],
    }
    fields = ["content", "timings/prompt_n", "truncated", "tokens_cached"]
    answer = post(front, "/infill", **shared, **typed, **sampling, response_fields=fields)
    assert list(answer) == fields
    assert answer["tokens_cached"] >= 512 > 256 > answer["timings/prompt_n"]
