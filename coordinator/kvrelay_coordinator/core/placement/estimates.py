"""Predicts one request's first token on given workers, from their measured pace, queues, caches and links."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.workers import WorkerView
from kvrelay_coordinator.core.placement.need import Need


class Reading(NamedTuple):
    """A worker evaluating the prompt."""

    seconds: float
    # What it costs the streams that run there.
    stall_s: float
    # What it need not evaluate, and the peer that it should ask for that.
    cached_tokens: int
    source: WorkerView | None


class Estimates:
    def __init__(self, need: Need, workers: Sequence[WorkerView], gap_s: float, now_s: float) -> None:
        self._n_prompt, self._gap_s, self._now_s = need.prompt.n_tokens, gap_s, now_s
        self._need = need
        self.cached = {worker: need.cached_tokens(worker) for worker in workers}
        # On a tie a decode worker first, since it may also hold an answer that the index cannot see.
        holders = [worker for worker, count in self.cached.items() if count]
        self._holders = sorted(holders, key=lambda worker: (-self.cached[worker], worker.role == "prefill"))
        self._readings: dict[WorkerView, Reading] = {}

    def reading(self, reader: WorkerView) -> Reading:
        if reader not in self._readings:
            self._readings[reader] = self._read(reader)
        return self._readings[reader]

    def _read(self, reader: WorkerView) -> Reading:
        pace, cached, pull_s = reader.pace, self.cached[reader], 0.0
        equals = (w for w in self._holders if w is not reader and w.fingerprint == reader.fingerprint)
        source = next((w for w in equals if w.can_send_to(reader, self._now_s)), None)
        # An equal match is worth asking too: the peer may have a checkpoint, or part of a page, that the reader lacks.
        if source is None or self.cached[source] < cached or cached == self._n_prompt:
            source = None
        elif (offered := self.cached[source]) > cached:
            pull_s = pace.state_bytes(offered - cached) / source.link_bytes_per_s(reader)
            cached, pull_s = (offered, pull_s) if pull_s < pace.prefill_s(cached, offered) else (cached, 0.0)
        wait_s, stall_s = reader.prefill_cost_s(cached, self._n_prompt, self._gap_s)
        return Reading(pull_s + wait_s, stall_s, cached, source)

    def handoff_s(self, reader: WorkerView, decode: WorkerView) -> float:
        """Pages travel during the prefill, so only the last one shows, unless the link is the slower of the two."""
        reading, speed = self.reading(reader), reader.link_bytes_per_s(decode)
        # It holds another's state under that one's keys.
        same = reader.fingerprint == decode.fingerprint
        missing = self._n_prompt - (self.cached[decode] if same else self._need.cached_tokens(decode, reader))
        last_page_s = reader.pace.state_bytes(min(missing, PAGE_TOKENS)) / speed
        queued_s = max(reading.seconds - reader.pace.prefill_s(reading.cached_tokens, self._n_prompt), 0)
        return max(reading.seconds + last_page_s, queued_s + reader.pace.state_bytes(missing) / speed)
