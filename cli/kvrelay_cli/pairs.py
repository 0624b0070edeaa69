"""Compares a running cluster's workers with each other, pair by pair, on the same tokens."""

import itertools
import secrets
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay import Client, Completion, InvalidRequestError, WorkerStatus
from kvrelay_common.limits import HEARTBEAT_S

TOP_TOKENS = 10
# One side's likeliest tokens are looked up among this many of the other's.
_LOOKED_UP = 200
# A link's speed is known after two large sections, and some models' state is only one.
_HANDOFFS = 2


@dataclass
class Pair:
    """One worker's handoff to another. Drifts are mean logprob differences from the receiver's own run."""

    sender: str
    receiver: str
    mixed_weights: bool
    # Of the sender answering by itself, and of a handoff.
    alone_drift: float | None = None
    drift: float | None = None
    max_drift: float | None = None
    # The share of steps at which the handoff has the same likeliest token.
    same_top_token: float | None = None
    link_bytes_per_s: float | None = None
    # Why there was no handoff.
    problem: str = ""
    # There should have been one.
    failed: bool = False


def _drifts(own: Completion, other: Completion) -> list[float]:
    drifts = []
    for ours, theirs in zip(own.logprobs, other.logprobs, strict=True):
        known = {entry.token: entry.logprob for entry in (*theirs.top, theirs.chosen)}
        # A token that is not listed has at most the last one's logprob.
        floor = theirs.top[-1].logprob
        gaps = (abs(e.logprob - known.get(e.token, min(floor, e.logprob))) for e in ours.top[:TOP_TOKENS])
        drifts.append(statistics.fmean(gaps))
    return drifts


def _link_speed(client: Client, pair: Pair, wait_s: float) -> float | None:
    """The speed that the sender has measured. Its report may come up to a heartbeat after the answer."""
    deadline_s = time.monotonic() + wait_s
    while True:
        speeds = {(link.sender, link.receiver): link.bytes_per_s for link in client.status().links}
        if (speed := speeds.get((pair.sender, pair.receiver))) or time.monotonic() >= deadline_s:
            return speed or None
        time.sleep(HEARTBEAT_S / 10)


def compare_pairs(
    client: Client, workers: Sequence[WorkerStatus], prompt: list[int], max_tokens: int
) -> Iterator[Pair]:
    """Hands the prompt off in each direction between any two of the workers, which must share a vocabulary."""

    def run(decode: WorkerStatus, prefill: str | None = None, **options: Any) -> Completion:
        # A new salt, or a cache would spare the workers what is being measured.
        options |= {"temperature": 0, "max_tokens": max_tokens, "logprobs": _LOOKED_UP, "window": 0}
        return client.generate(
            prompt, decode_worker=decode.id, prefill_worker=prefill, cache_salt=secrets.token_hex(8), **options
        )

    first = run(workers[0], ignore_eos=True)
    # All runs are held to these tokens, so that one different choice does not derail the rest.
    same = "start: " + " ".join(f"<[{token}]>" for token in first.tokens)
    own = {workers[0].id: first} | {worker.id: run(worker, grammar=same) for worker in workers[1:]}
    for sender, receiver in itertools.permutations(workers, 2):
        baseline = own[receiver.id]
        pair = Pair(sender.id, receiver.id, sender.fingerprint["weights"] != receiver.fingerprint["weights"])
        pair.alone_drift = statistics.fmean(_drifts(baseline, own[sender.id]))
        for number in range(1, _HANDOFFS + 1):
            try:
                answer = run(receiver, sender.id, grammar=same)
            except InvalidRequestError as error:
                pair.problem = error.message
                break
            if answer.trace.route != "remote":
                pair.failed = True
                pair.problem = "; ".join(dict.fromkeys(f"{one.reason}: {one.detail}" for one in answer.trace.fallbacks))
                break
            drifts = _drifts(baseline, answer)
            # A sound second handoff must not hide a wrong first one.
            pair.drift = max(statistics.fmean(drifts), pair.drift or 0.0)
            pair.max_drift = max(*drifts, pair.max_drift or 0.0)
            tops = zip(baseline.logprobs, answer.logprobs, strict=True)
            pair.same_top_token = statistics.fmean(a.top[0].token == b.top[0].token for a, b in tops)
            pair.link_bytes_per_s = _link_speed(client, pair, wait_s=HEARTBEAT_S if number == _HANDOFFS else 0.0)
            if pair.link_bytes_per_s:
                break
        yield pair
