"""What is known of one request, from its first byte to its outcome."""

import secrets
import time
from dataclasses import dataclass, field

from kvrelay.errors import KvrelayError
from kvrelay_coordinator.core.lifecycle.tracing import Tracer

OK = "ok"


@dataclass(eq=False)
class Record:
    api: str
    # The W3C headers by which a caller's trace goes on here.
    trace_headers: dict[str, str]
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    started_s: float = field(default_factory=time.monotonic)
    started_unix_s: float = field(default_factory=time.time)
    # The cluster's name for the model, never the client's.
    model: str = ""
    # By choice. Empty until the request is admitted.
    tracers: dict[int, Tracer] = field(default_factory=dict)
    # OK, or an error's code. Empty while the request runs.
    outcome: str = ""
    ended_s: float | None = None

    def fail(self, error: KvrelayError) -> None:
        """Only the code is kept, since a message may quote the request."""
        self.outcome = error.code

    def total(self, name: str) -> int:
        """One of the traces' counts, over all choices."""
        return sum(getattr(tracer.trace, name) for tracer in self.tracers.values())

    def summary(self, now_s: float) -> dict[str, str | float]:
        """Counts are over all choices. The route and the times of phases are the first one's."""
        summary: dict[str, str | float] = {"outcome": self.outcome, "api": self.api, "model": self.model}
        if first := next(iter(self.tracers.values()), None):
            trace, tracers = first.trace, self.tracers.values()
            reasons = {fallback.reason: None for tracer in tracers for fallback in tracer.trace.fallbacks}
            summary |= {
                name: getattr(trace, name) for name in ("route", "route_reason", "prefill_worker", "decode_worker")
            }
            summary |= {"choices": len(tracers), "fallbacks": ",".join(reasons)}
            summary |= {name: self.total(name) for name in ("attempts", "prompt_tokens", "cached_tokens")}
            summary["generated_tokens"] = sum(tracer.n_generated for tracer in tracers)
            summary |= {name: self.total(name) for name in ("state_bytes", "drafted", "accepted")}
            for name in ("queue_ms", "prefill_ms", "transfer_ms", "first_token_ms", "decode_ms"):
                summary[name] = round(getattr(trace, name), 1)
        return summary | {"total_ms": round(((self.ended_s or now_s) - self.started_s) * 1000, 1)}
