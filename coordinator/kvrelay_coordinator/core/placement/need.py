"""One choice's demand on the fleet, and what its earlier attempts have taught."""

from collections import Counter
from dataclasses import dataclass, field

from kvrelay_common.limits import cells_to_admit
from kvrelay_coordinator.core.cluster.catalog import Pin
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import WorkerView


@dataclass
class Need:
    pin: Pin
    prompt: PromptKeys
    max_tokens: int
    accepted_tokens: int = 0
    # Zero without a rotating window. A rebuilt window is a new `prompt`, which covers the tokens accepted by then.
    window_tokens: int = 0
    covered_tokens: int = 0
    # Set for a prompt with images: only a worker that has this projector can evaluate it.
    projector: str = ""
    cold: bool = False
    local_only: bool = False
    # Set where only one kind of worker will do.
    fingerprint: bytes | None = None
    # By id, where the request names its workers.
    decode_worker: str = ""
    prefill_worker: str = ""
    resend_from: str | None = None
    # By address. A decode worker is avoided only while there is another.
    decode_failures: Counter[str] = field(default_factory=Counter)
    avoid_prefill: set[str] = field(default_factory=set)
    # Tokens that a worker has just computed for another request, and may not have reported yet.
    warm: dict[str, int] = field(default_factory=dict)
    # A prefill is moved to an idle worker at most once: from this address, where it does not return before that time.
    moved_from: str = ""
    moving_until_s: float = 0.0

    @property
    def n_tokens(self) -> int:
        return self._within_window(self.prompt.n_tokens + self.accepted_tokens - self.covered_tokens)

    @property
    def most_tokens(self) -> int:
        return self._within_window(self.prompt.n_tokens + self.max_tokens)

    def _within_window(self, n_tokens: int) -> int:
        return min(n_tokens, self.window_tokens or n_tokens)

    def decode_cells(self, worker: WorkerView) -> int:
        slot_tokens = self._within_window(worker.report.context_tokens)
        return cells_to_admit(self.n_tokens, self.max_tokens - self.accepted_tokens, slot_tokens)

    def can_read(self, worker: WorkerView) -> bool:
        return self.projector in ("", worker.report.projector) and self.prompt.n_tokens <= worker.report.context_tokens

    def has_left(self, worker: WorkerView, now_s: float) -> bool:
        return worker.address == self.moved_from and now_s < self.moving_until_s

    def cached_tokens(self, worker: WorkerView, sender: WorkerView | None = None) -> int:
        """Under the worker's own keys, or those of a `sender` of another fingerprint."""
        if self.cold:
            return 0
        if sender:
            return worker.index.cached_tokens(self.prompt.under(sender.fingerprint))
        indexed = worker.index.cached_tokens(self.prompt.under(worker.fingerprint))
        return max(indexed, self.warm.get(worker.address, 0))
