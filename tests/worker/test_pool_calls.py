"""A worker's own calls for embeddings, over gRPC."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_chaos import tiny_models
from kvrelay_worker.engine.layout import EngineOptions
from kvrelay_worker.engine.pooler import Pooler
from support import TOLERANCE, weights_of


class Caller:
    def __init__(self, node):
        self.stub = WorkerServiceStub(grpc.insecure_channel(node.address))
        self.report = self.ready()
        self.weights = self.report.status.fingerprint["weights"]

    def ready(self):
        reports = self.stub.Watch(wpb.WatchRequest(), wait_for_ready=True, timeout=60)
        report = next(report for report in reports if report.status.state == "ready")
        reports.cancel()
        return report

    def pool(self, inputs):
        return self.stub.Pool(wpb.PoolRequest(weights=self.weights, inputs=[pb.TokenIds(ids=ids) for ids in inputs]))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_models.write_encoder(tmp_path_factory.mktemp("encoder") / "bert.gguf")


@pytest.fixture(scope="module")
def embedder(module_rig, encoder):
    return Caller(module_rig.worker(encoder, "both"))


def test_concurrent_calls_get_their_own_vectors(embedder, encoder):
    report, pooler = embedder.report, Pooler(weights_of(encoder), "", EngineOptions(1, 1), None)
    assert (report.pooling, report.dimensions, report.context_tokens) == ("mean", 64, 512)
    texts = [pb.Prompt(text="ab c" * count) for count in range(1, 25)]
    inputs = embedder.stub.PrepareInputs(wpb.PrepareInputsRequest(weights=embedder.weights, inputs=texts)).inputs
    assert [(one.ids[0], len(one.ids), one.ids[-1]) for one in inputs] == [(2, 3 * n + 2, 3) for n in range(1, 25)]
    calls = [[one.ids for one in inputs[start::6]] for start in range(6)]
    with ThreadPoolExecutor(6) as threads:
        for call, response in zip(calls, threads.map(embedder.pool, calls), strict=True):
            for ids, vector in zip(call, response.vectors, strict=True):
                (alone,) = pooler.pool([np.array(ids, np.int32)])
                assert np.frombuffer(vector, "<f4") == pytest.approx(alone[0], abs=TOLERANCE)
    assert embedder.ready().status.evaluated_tokens == sum(len(one.ids) for one in inputs)


@pytest.mark.parametrize(
    ("bad", "message"), [([], "input 1 is empty"), ([5] * 513, "input 1 has 513 tokens"), ([-1], "out of range")]
)
def test_a_bad_input_is_named(embedder, bad, message):
    with pytest.raises(grpc.RpcError, match=message):
        embedder.pool([[5], bad])
    assert len(embedder.pool([[5] * 512]).vectors) == 1


def test_an_encoder_does_not_generate(embedder):
    with pytest.raises(grpc.RpcError, match="cannot generate"):
        next(
            embedder.stub.Decode(iter([wpb.DecodeRequest(open=wpb.DecodeOpen(work=wpb.Work(prompt=[5]), local=True))]))
        )
