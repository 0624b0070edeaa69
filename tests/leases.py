"""Drives workers through their own protocol, as a coordinator would."""

import queue
from types import SimpleNamespace

import grpc

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import wait_until
from kvrelay_common.pages import fingerprint_digest


class Worker:
    def __init__(self, node):
        self.node, self.stub = node, WorkerServiceStub(grpc.insecure_channel(node.address))
        wait_until(lambda: self.status().state == "ready", "the worker", 60)
        self.fingerprint = fingerprint_digest(self.status().fingerprint)

    def status(self):
        call = self.stub.Watch(wpb.WatchRequest(), timeout=30, wait_for_ready=True)
        status = next(call).status
        call.cancel()
        return status

    def opening(self, prompt, work=None, **fields):
        sampling = pb.Sampling(seed=3, ignore_eos=True, frequency_penalty=0.1)
        fields = {"local": True, "max_tokens": 1000, "logprobs": tiny_models.N_VOCAB, "sampling": sampling, **fields}
        return wpb.DecodeOpen(work=wpb.Work(fingerprint=self.fingerprint, prompt=prompt, **(work or {})), **fields)

    def decode(self, prompt, work=None, **fields):
        return Lease(self.stub, self.opening(prompt, work, **fields))

    def settle(self):
        self.node.faults.heal()
        wait_until(lambda: not ((status := self.status()).slots_busy or status.open_calls), "an idle worker")
        assert "Traceback" not in self.node.log(), self.node.log()


class Lease:
    """One Decode call, and the tokens that it has brought so far."""

    def __init__(self, stub, opening):
        self._commands, self.tokens = queue.SimpleQueue(), []
        self.command(open=opening)
        self.call = stub.Decode(iter(self._commands.get, None), timeout=60)

    def command(self, **command):
        self._commands.put(wpb.DecodeRequest(**command))

    def _read(self):
        event = next(self.call)
        assert not event.HasField("fault"), event
        self.tokens += event.tokens.tokens
        return event

    def until(self, kind):
        while not (event := self._read()).HasField(kind):
            assert not event.HasField("move_failed"), event
        return getattr(event, kind)

    def read_tokens(self, count):
        while len(self.tokens) < count:
            self._read()
        return self.tokens

    def close(self):
        self._commands.put(None)
        return list(self.call)


def answer_of(tokens):
    """In the shape that `support.drift` takes."""
    return SimpleNamespace(tokens=[token.id for token in tokens], logprobs=[token.logprobs for token in tokens])
