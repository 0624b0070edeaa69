"""What a scheduler has done since it started. The keys are fixed, so other threads may read without a lock."""

from kvrelay_common.faults import Reason


class Totals:
    """The counts behind a worker's status and metrics."""

    def __init__(self) -> None:
        self.evaluated_tokens = self.cached_tokens = self.received_bytes = 0
        self.lookups = {"hit": 0, "miss": 0}
        self.restores = {"handoff": 0, "file": 0, "peer": 0, "cache": 0}
        self.resets: dict[str, int] = dict.fromkeys(Reason, 0)
        self.busy_s = {"prefill": 0.0, "decode": 0.0, "restore": 0.0}

    def resumed(self, cached_tokens: int, *, pulled: bool) -> None:
        self.cached_tokens += cached_tokens
        self.lookups["hit" if cached_tokens else "miss"] += 1
        if cached_tokens:
            self.restores["peer" if pulled else "cache"] += 1
