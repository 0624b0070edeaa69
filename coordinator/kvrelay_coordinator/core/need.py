"""One choice's demand on the fleet, and what its earlier attempts have taught."""

from collections import Counter
from dataclasses import dataclass, field

from kvrelay_common.limits import cells_to_admit
from kvrelay_coordinator.core.catalog import Pin
from kvrelay_coordinator.core.prompt import PromptKeys
from kvrelay_coordinator.core.workers import WorkerView


@dataclass
class Need:
    pin: Pin
    prompt: PromptKeys
    max_tokens: int
    accepted_tokens: int = 0
    cold: bool = False
    local_only: bool = False
    # Set where only one kind of worker will do.
    fingerprint: bytes | None = None
    resend_from: str | None = None
    # By address. A decode worker is avoided only while there is another.
    decode_failures: Counter[str] = field(default_factory=Counter)
    avoid_prefill: set[str] = field(default_factory=set)
    # Tokens that a worker has just computed for another request, and may not have reported yet.
    warm: dict[str, int] = field(default_factory=dict)
    # A prefill is moved to an idle worker at most once.
    moved: bool = False

    @property
    def n_tokens(self) -> int:
        return self.prompt.n_tokens + self.accepted_tokens

    def decode_cells(self, worker: WorkerView) -> int:
        return cells_to_admit(self.n_tokens, self.max_tokens - self.accepted_tokens, worker.report.context_tokens)

    def cached_tokens(self, worker: WorkerView) -> int:
        if self.cold:
            return 0
        indexed = worker.index.cached_tokens(self.prompt.under(worker.fingerprint))
        return max(indexed, self.warm.get(worker.address, 0))
