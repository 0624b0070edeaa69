"""What a coordinator believes of a worker. All of it is soft: the worker's own grant or refusal has the last word."""

from dataclasses import dataclass, field

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import fingerprint_digest
from kvrelay_coordinator.core.index import PageIndex

_FREE_FAILURES = 2
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 15.0


@dataclass
class Backoff:
    """After a few failures in a row, keeps requests away for a doubling time. The next request is the probe."""

    failures: int = 0
    until_s: float = 0.0

    def failed(self, now_s: float) -> None:
        if now_s < self.until_s:
            return  # requests that were already under way
        self.failures += 1
        if self.failures > _FREE_FAILURES:
            doublings = min(self.failures - _FREE_FAILURES - 1, 16)
            self.until_s = now_s + min(_FIRST_BACKOFF_S * 2**doublings, _MAX_BACKOFF_S)

    def succeeded(self) -> None:
        self.failures, self.until_s = 0, 0.0


@dataclass(eq=False)
class Claim:
    """One slot that this coordinator holds, or is asking for."""

    cells: int
    tokens_to_prefill: int


@dataclass(eq=False)
class WorkerView:
    address: str
    state: str = "unreachable"
    # The last report with a model in it. It outlives the worker, so that requests know what to wait for.
    report: wpb.WatchResponse = field(default_factory=wpb.WatchResponse)
    id: str = ""
    role: str = ""
    model: str = ""
    weights: str = ""
    fingerprint: bytes = b""
    # Where other workers reach it.
    peer_address: str = ""

    claims: set[Claim] = field(default_factory=set)
    index: PageIndex = field(default_factory=PageIndex)
    backoff: Backoff = field(default_factory=Backoff)
    # By the address of the receiving worker.
    link_backoffs: dict[str, Backoff] = field(default_factory=dict)
    full_until_s: float = 0.0

    def update(self, report: wpb.WatchResponse) -> None:
        status = report.status
        self.state, self.id, self.role = status.state, status.id, status.role
        self.peer_address = status.address or self.address
        if status.model or status.source != self.report.status.source:
            if status.fingerprint != self.report.status.fingerprint:
                self.fingerprint = fingerprint_digest(status.fingerprint)
            self.report, self.model, self.weights = report, status.model, status.fingerprint.get("weights", "")
        self.index.update(report)

    def lost(self) -> None:
        self.state = "unreachable"
        self.index = PageIndex()

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def slots_taken(self) -> int:
        return len(self.claims) + self.report.foreign_slots

    @property
    def tokens_to_prefill(self) -> int:
        return sum(claim.tokens_to_prefill for claim in self.claims)

    def has_room(self, cells: int, now_s: float) -> bool:
        status = self.report.status
        taken = self.report.foreign_cells + sum(claim.cells for claim in self.claims)
        return now_s >= self.full_until_s and self.slots_taken < status.slots and taken + cells <= status.cells

    def link_to(self, receiver: "WorkerView") -> Backoff:
        return self.link_backoffs.setdefault(receiver.address, Backoff())

    def can_send_to(self, receiver: "WorkerView", now_s: float) -> bool:
        link = self.link_backoffs.get(receiver.address)
        return self.ready and self.fingerprint == receiver.fingerprint and (link is None or now_s >= link.until_s)
