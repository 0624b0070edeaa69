"""What a job asks of the fleet for its next attempt."""

from dataclasses import dataclass
from functools import cached_property

from kvrelay_common.limits import cells_to_admit
from kvrelay_coordinator.core.cluster.catalog import Binding
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.cluster.workers import WorkerView


@dataclass(frozen=True)
class Demand:
    """Follows from the request and the tokens that it has so far. What its failures have taught is in its History."""

    binding: Binding
    prompt: PromptKeys
    max_tokens: int = 1
    accepted_tokens: int = 0
    # Zero without a rotating window. A rebuilt window is a new `prompt`, which covers the tokens accepted by then.
    window_tokens: int = 0
    covered_tokens: int = 0
    # Set for a prompt with images: only a worker that has this projector can evaluate it.
    projector: str = ""
    # Those of the proto's Features that the decode worker must have.
    features: frozenset[int] = frozenset()
    # Set where only one kind of worker will do.
    fingerprint: bytes | None = None
    # False for work that one worker must do by itself.
    may_hand_off: bool = True
    # By id, where the request names its workers.
    decode_worker: str = ""
    prefill_worker: str = ""
    # Lower goes sooner. Within a priority, callers share the workers fairly.
    priority: int = 0
    caller: str = ""
    # True for inputs that are to be embedded or ranked. `prompt` is then all of them, joined.
    pools: bool = False

    def tokens_held(self, accepted_tokens: int) -> int:
        """What the decode worker's slot holds once the answer has this length."""
        return self._within_window(self.prompt.n_tokens + accepted_tokens - self.covered_tokens)

    @cached_property
    def n_tokens(self) -> int:
        """What the slot holds at the start of the attempt."""
        return self.tokens_held(self.accepted_tokens)

    @cached_property
    def least_context_tokens(self) -> int:
        return max(self.n_tokens, self.window_tokens)

    @cached_property
    def most_tokens(self) -> int:
        """What the slot holds if the answer runs to its limit."""
        return self._within_window(self.prompt.n_tokens + self.max_tokens)

    def decode_cells(self, worker: WorkerView) -> int:
        """The room that this worker must have to grant the slot."""
        slot_tokens = self._within_window(worker.context_tokens)
        return cells_to_admit(self.n_tokens, self.max_tokens - self.accepted_tokens, slot_tokens)

    def _within_window(self, n_tokens: int) -> int:
        return min(n_tokens, self.window_tokens or n_tokens)
