"""llama-server's `timings` and `prompt_progress`, which its clients show as speeds and as a progress bar."""

import time

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Json


def _rates(name: str, n_tokens: int, n_timed: int, elapsed_ms: float) -> Json:
    measured = n_timed > 0 and elapsed_ms > 0
    return {
        f"{name}_n": n_tokens,
        f"{name}_ms": elapsed_ms,
        f"{name}_per_token_ms": elapsed_ms / n_timed if measured else 0.0,
        f"{name}_per_second": 1000 * n_timed / elapsed_ms if measured else 0.0,
    }


def of_trace(trace: pb.Trace, n_generated: int) -> Json:
    """The timings of one choice. Its first token comes from the prefill, so it is not part of the decoding speed."""
    n_new = trace.prompt_tokens - trace.cached_tokens
    return {
        "cache_n": trace.cached_tokens,
        **_rates("prompt", n_new, n_new, trace.prefill_ms + trace.transfer_ms),
        **_rates("predicted", n_generated, n_generated - 1, trace.decode_ms),
        **({"draft_n": trace.drafted, "draft_n_accepted": trace.accepted} if trace.drafted else {}),
    }


class Stopwatch:
    """Follows one choice while it runs, as the front sees it, since its trace comes only at its end."""

    def __init__(self, prompt_tokens: int) -> None:
        self.n_tokens = 0
        self._prompt_tokens, self._cached_tokens = prompt_tokens, 0
        self._started_s, self._first_token_ms = time.monotonic(), 0.0

    def _elapsed_ms(self) -> float:
        return (time.monotonic() - self._started_s) * 1000

    def progress(self, progress: pb.Progress) -> Json:
        """Notes a Progress event, and returns it as `prompt_progress`."""
        self._cached_tokens = progress.cached_tokens
        return {
            "phase": progress.phase,
            "total": progress.total_tokens,
            "cache": progress.cached_tokens,
            "processed": progress.done_tokens,
            "time_ms": round(self._elapsed_ms()),
            **({"load_progress": round(progress.load_progress, 3)} if progress.phase == "loading" else {}),
        }

    def timings(self, delta: pb.Delta) -> Json:
        """The timings up to this delta, whose tokens must be in `n_tokens` already."""
        if delta.finish_reason:
            return of_trace(delta.trace, self.n_tokens)
        elapsed_ms = self._elapsed_ms()
        self._first_token_ms = self._first_token_ms or elapsed_ms
        so_far = pb.Trace(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            prefill_ms=self._first_token_ms,
            decode_ms=elapsed_ms - self._first_token_ms,
        )
        return of_trace(so_far, self.n_tokens)
