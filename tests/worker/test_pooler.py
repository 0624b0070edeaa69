"""Vectors from encoder and decoder models, against a bare context, and the batches that calls share."""

import ctypes
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

from kvrelay_chaos import tiny_models
from kvrelay_worker import models
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.pooler import Pooler
from kvrelay_worker.errors import EngineError, ModelError, UnfitError
from kvrelay_worker.models.watch import FileWatch
from kvrelay_worker.pooling.batches import PoolJob, PoolScheduler
from kvrelay_worker.scheduler.chores import Chores
from kvrelay_worker.startup.loading import load_model
from support import TOLERANCE


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("encoders")
    encoders = {
        name: tiny_models.write_encoder(folder / f"{name}.gguf", ranks=name == "ranker") for name in ("bert", "ranker")
    }
    return lambda name: encoders.get(name) or tiny(name)


def load(path, **settings):
    return load_model(WorkerConfig(model=str(path), **settings), models.resolve(str(path)), Engine)


def inputs(*lengths):
    return [np.random.default_rng(length).integers(5, 190, length, dtype=np.int32) for length in lengths]


def bare(pooler, tokens):
    """One input in one pass, through a context with llama.cpp's defaults."""
    params, pooled = llama_cpp.llama_context_default_params(), pooler.pooling != "none"
    params.embeddings, params.pooling_type = True, getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{pooler.pooling.upper()}")
    params.n_ctx, params.n_threads, params.n_threads_batch = 512, 1, 1
    context = llama_cpp.llama_init_from_model(pooler.weights.handle, params)
    batch = llama_cpp.llama_batch_get_one(tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(tokens))
    assert llama_cpp.llama_decode(context, batch) == 0
    first = llama_cpp.llama_get_embeddings_seq(context, 0) if pooled else llama_cpp.llama_get_embeddings(context)
    rows = np.ctypeslib.as_array(first, (1 if pooled else len(tokens), pooler.dimensions)).copy()
    llama_cpp.llama_free(context)
    return rows


@pytest.mark.parametrize(
    ("name", "pooling"),
    [
        *((name, pooling) for name in ("bert", "llama") for pooling in ("none", "mean", "cls", "last")),
        ("ranker", "rank"),
        ("gemma3", "mean"),
        ("qwen35", "none"),
        ("qwen35", "last"),
        ("mamba", "mean"),
    ],
)
def test_batched_and_long_inputs_get_the_vectors_of_a_bare_context(model, name, pooling):
    pooler = load(model(name), pooling=pooling, ubatch_size=64, ctx=512)
    for batch in (inputs(30, 1, 7, 50), inputs(300), inputs(*[2] * 64)):
        vectors = pooler.pool(batch)
        assert len(vectors) == len(batch)
        for tokens, rows in zip(batch[-4:], vectors[-4:], strict=True):
            assert rows == pytest.approx(bare(pooler, tokens), abs=2 * TOLERANCE)
    one, other = pooler.pool(inputs(9, 10))
    assert np.abs(one[0] - other[0]).max() > 10 * TOLERANCE


def test_the_model_or_the_flags_choose_the_pooling(model):
    loaded = [
        load(model("bert")),
        load(model("bert"), pooling="cls"),
        load(model("ranker")),
        load(model("llama"), embedding=True),
    ]
    assert [(one.pooling, one.dimensions, one.input_tokens) for one in loaded] == [
        ("mean", 64, 512),
        ("cls", 64, 512),
        ("rank", 1, 512),
        ("none", 64, 8192),
    ]
    generating = load(model("llama"), ctx=512)
    assert not isinstance(generating, Pooler)
    assert len({one.fingerprint["weights"] for one in [*loaded, generating]}) == 5
    assert load(model("bert"), ctx=4096).input_tokens == 512


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"reranking": True}, "has no classifier"),
        ("ranker", {"reranking": True, "pooling": "mean"}, "cannot go with --pooling mean"),
        ("bert", {"speculate": "ngram"}, "for a model that generates"),
    ],
)
def test_flags_that_contradict_the_model_are_refused(model, name, settings, message):
    with pytest.raises(ModelError, match=message):
        load(model(name), **settings)


@pytest.mark.parametrize("lengths", [(), (0,), (513,), (100, 100), (1,) * 65])
def test_a_batch_that_would_abort_is_an_error(model, lengths):
    with pytest.raises(EngineError, match="do not make a batch"):
        load(model("bert")).pool(inputs(*lengths))


def run_jobs(pool, *lengths_by_job, dropped=()):
    """Each input's tokens are its job's index. Returns the jobs, and their faults in the order of their ends."""
    chores, ends = Chores(), []
    scheduler = PoolScheduler(SimpleNamespace(batch_tokens=10, pool=pool, prove=lambda: None), chores, FileWatch(), 4)

    def finish(index, fault):
        ends.append((index, fault and fault.reason))
        if len(ends) + len(dropped) == len(lengths_by_job):
            chores.close()

    jobs = [
        PoolJob("", [np.full(length, index) for length in lengths], lambda fault, index=index: finish(index, fault))
        for index, lengths in enumerate(lengths_by_job)
    ]
    for index, job in enumerate(jobs):
        scheduler.submit(job)
        job.is_over = index in dropped
    scheduler.run()
    return jobs, ends


def test_calls_take_turns_in_shared_batches():
    batches = []

    def pool(batch):
        batches.append([int(tokens[0]) for tokens in batch])
        return [np.float32([[len(tokens)]]) for tokens in batch]

    jobs, ends = run_jobs(pool, [3, 4, 40, 2], [5], [1, 1], [1], dropped=[3])
    assert batches == [[0, 1, 2], [0, 2], [0], [0]]
    assert ends == [(1, None), (2, None), (0, None)]
    assert np.frombuffer(b"".join(jobs[0].vectors), "<f4").tolist() == [3, 4, 40, 2]


def test_a_non_finite_vector_fails_only_its_call():
    _, ends = run_jobs(lambda batch: [np.float32([[np.nan if tokens[0] else 1]]) for tokens in batch], [1, 1], [1, 1])
    assert ends == [(1, "non_finite_logits"), (0, None)]


def test_an_engine_that_fails_every_batch_leaves_service():
    def fail(_):
        raise EngineError("broken")

    assert run_jobs(fail, [10], [10])[1] == [(0, "engine_failed"), (1, "engine_failed")]
    with pytest.raises(UnfitError, match="fails every batch"):
        run_jobs(fail, [10], [10], [10])
