"""Helpers for tests that run a cluster: prompts that no cache has seen, and the comparison with an unsplit run."""

import functools
import itertools
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvrelay_chaos import tiny_models
from kvrelay_chaos.rig import CoordinatorNode, WorkerNode
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.sampler import log_softmax
from kvrelay_worker.engine.weights import Weights

# On tiny models rounding moves a logit by at most 0.0024, and a wrong state by at least 0.069.
TOLERANCE = 0.005
# The token sampled from the trailing logits, which are right even when the state is not, and the 16 after it.
CHECKED = {"max_tokens": 17, "temperature": 0, "ignore_eos": True, "logprobs": tiny_models.N_VOCAB}

_seeds = itertools.count()
_reference_lock = threading.Lock()


def fresh_prompt(n_tokens):
    """Its first two tokens are like no other prompt's, and its first like none of the 255 before."""
    seed = next(_seeds)
    ids = np.random.default_rng(seed).integers(0, 256, n_tokens)
    ids[:2] = [seed % 256, seed // 256][:n_tokens]
    return (ids + tiny_models.FIRST_BYTE).tolist()


@functools.cache
def weights_of(path):
    return Weights([Path(path)])


@contextmanager
def bare_context(model, cells, **options):
    with _reference_lock, Reference(weights_of(model), cells, **options) as reference:
        yield reference


def unsplit_logprobs(model, prompt, tokens, **options):
    with bare_context(model, len(prompt) + len(tokens), **options) as reference:
        return np.stack([log_softmax(row) for row in reference.logits(prompt, tokens)])


def drift(model, prompt, answer, **options):
    """The largest difference between the logprobs of an answer and those of one bare context fed the same tokens."""
    return drift_from(unsplit_logprobs(model, prompt, answer.tokens, **options), answer)


def drift_from(rows, answer):
    assert len(answer.logprobs) == len(rows)
    return max(
        abs(other.logprob - row[other.token])
        for entry, row in zip(answer.logprobs, rows, strict=True)
        for other in (entry.chosen, *entry.top)
    )


def worker_status(coordinator, node):
    return next(worker for worker in coordinator.client.status().workers if worker.id == node.name)


@dataclass
class Pair:
    """One prefill worker, one decode worker and a coordinator that hands off whenever it can."""

    model: Path
    prefill: WorkerNode
    decode: WorkerNode
    coordinator: CoordinatorNode

    @classmethod
    def start(cls, rig, model, *, prefill=None, decode=None, coordinator=None, **both):
        nodes = (
            rig.worker(model, "prefill", **{**both, **(prefill or {})}),
            rig.worker(model, "decode", **{**both, **(decode or {})}),
        )
        pair = cls(model, *nodes, rig.coordinator(nodes, **{"route": "remote", **(coordinator or {})}))
        pair.coordinator.wait_ready()
        return pair

    @property
    def client(self):
        return self.coordinator.client

    def checked(self, prompt, **options):
        """An answer whose logits have been found equal to an unsplit run's."""
        answer = self.client.generate(prompt, **{**CHECKED, **options})
        assert drift(self.model, prompt, answer) < TOLERANCE
        return answer

    def settle(self):
        """Ends injected faults, and fails if anything is still held or a server has logged a traceback."""
        self.prefill.faults.heal()
        self.decode.faults.heal()
        self.coordinator.wait_idle()
        for node in (self.prefill, self.decode, self.coordinator):
            assert "Traceback" not in node.log(), node.log()


def reasons(answer):
    return [fallback.reason for fallback in answer.trace.fallbacks]


def read_tokens(stream, count):
    """Reads until at least `count` tokens have come."""
    seen = 0
    while seen < count:
        seen += len(next(stream).tokens)


def text_tokens(text):
    """As the tiny models tokenize it, without the BOS."""
    return [tiny_models.N_VOCAB - 1 if byte == 32 else tiny_models.FIRST_BYTE + byte for byte in text.encode()]


def other_than(token, step=1):
    """A list of one token, which is not `token`."""
    return [(token - tiny_models.FIRST_BYTE + step) % 256 + tiny_models.FIRST_BYTE]
