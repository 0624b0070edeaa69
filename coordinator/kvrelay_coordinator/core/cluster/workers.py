"""What a coordinator believes of a worker. All of it is soft: the worker's own grant or refusal has the last word."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.limits import ASSUMED_LINK_BYTES_PER_S
from kvrelay_common.pace import Line, Pace
from kvrelay_common.pages import fingerprint_digest
from kvrelay_coordinator.core.cluster.index import Holders, PageIndex

_UNKNOWN_PACE = Pace(Line(0), Line(0), 0, 0)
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
    # It runs a stream, now or after its prefill.
    decodes: bool
    # The part of a prompt that the worker still has to evaluate for it.
    unread: range = range(0)
    priority: int = 0
    # False until its stream's first token.
    has_started: bool = True


class Profile(NamedTuple):
    """What placement's hard rules ask of a worker, but for its context length. It changes only when it restarts."""

    role: str = ""
    pinned: bool = False
    model: str = ""
    fingerprint: bytes = b""
    kin: bytes = b""
    accepts_kin: tuple[bytes, ...] = ()
    projector: str = ""
    max_prefill_tokens: int = 0
    features: frozenset[int] = frozenset()
    # It embeds or ranks, and generates nothing.
    pools: bool = False


@dataclass(eq=False)
class WorkerView:
    """One worker: its last report, the slots that this coordinator has claimed on it, and how it has fared."""

    address: str
    holders: InitVar[Holders]
    # Called when its profile or its context length has changed.
    on_new_profile: Callable[[], None] = lambda: None
    state: str = "unreachable"
    # The last report with a model in it. It outlives the worker, so that requests know what to wait for.
    report: wpb.WatchResponse = field(default_factory=wpb.WatchResponse)
    # It has answered, or failed to.
    tried: bool = False
    id: str = ""
    role: str = ""
    model: str = ""
    weights: str = ""
    fingerprint: bytes = b""
    # Where other workers reach it.
    peer_address: str = ""
    pace: Pace = _UNKNOWN_PACE
    profile: Profile = field(default_factory=Profile)
    context_tokens: int = 0
    # The slots that no other coordinator has taken.
    open_slots: int = 0
    # From its very last report, since a worker that waits for a lender has no model.
    lenders: list[pb.LenderStatus] = field(default_factory=list)
    # How much of its model it has loaded, while it is loading that on lenders.
    pooled_load: float | None = None
    # Its host will stop it. Until then it serves the requests that are bound to its weights already.
    retiring: bool = False

    claims: set[Claim] = field(default_factory=set)
    index: PageIndex = field(init=False)
    backoff: Backoff = field(default_factory=Backoff)
    # By the address of the receiving worker.
    link_backoffs: dict[str, Backoff] = field(default_factory=dict)
    full_until_s: float = 0.0

    def __post_init__(self, holders: Holders) -> None:
        self.index = PageIndex(self.address, holders)

    def update(self, report: wpb.WatchResponse) -> None:
        status, self.tried = report.status, True
        self.state, self.id, self.role = status.state, status.id, status.role
        self.peer_address, self.lenders = status.address or self.address, list(status.lenders)
        self.pooled_load = report.pooled_load if report.HasField("pooled_load") else None
        if status.model or status.source != self.report.status.source:
            if status.fingerprint != self.report.status.fingerprint:
                self.fingerprint = fingerprint_digest(status.fingerprint)
            self.report, self.model, self.weights = report, status.model, status.fingerprint.get("weights", "")
            self.pace = Pace.from_proto(report.pace)
            self.open_slots = status.slots - report.foreign_slots
        self._update_profile()
        self.index.update(report)

    def _update_profile(self) -> None:
        report = self.report
        profile = Profile(
            role=self.role,
            pinned=report.pinned,
            model=self.model,
            fingerprint=self.fingerprint,
            kin=report.kin,
            accepts_kin=tuple(report.accepts_kin),
            projector=report.projector,
            max_prefill_tokens=report.max_prefill_tokens,
            features=frozenset(report.features),
            pools=bool(report.pooling),
        )
        if (profile, report.context_tokens) != (self.profile, self.context_tokens):
            self.profile, self.context_tokens = profile, report.context_tokens
            self.on_new_profile()

    def lost(self) -> None:
        self.state, self.tried = "unreachable", True
        self.index.clear()

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def is_open(self) -> bool:
        """Whether new requests may be bound to it."""
        return self.ready and not self.retiring

    @property
    def slots_taken(self) -> int:
        return len(self.claims) + self.report.foreign_slots

    def link_bytes_per_s(self, peer: "WorkerView") -> float:
        """The speed between the two workers, as measured by whichever of them dialled."""
        ours, theirs = self.report.link_bytes_per_s, peer.report.link_bytes_per_s
        return ours.get(peer.peer_address) or theirs.get(self.peer_address) or ASSUMED_LINK_BYTES_PER_S

    def has_room(self, cells: int, now_s: float, spare_slots: int = 0) -> bool:
        """Whether it would grant one more slot of this many cells."""
        return now_s >= self.full_until_s and self.fits(cells, self.claims, spare_slots)

    def fits(self, cells: int, claims: Collection[Claim], spare_slots: int) -> bool:
        """Whether, beside these of its claims, a slot of this many cells fits with so many slots to spare."""
        if len(claims) + spare_slots >= self.open_slots:
            return False
        taken = self.report.foreign_cells + sum(claim.cells for claim in claims)
        return taken + cells <= self.report.status.cells

    def link_to(self, receiver: "WorkerView") -> Backoff:
        return self.link_backoffs.setdefault(receiver.address, Backoff())

    def takes_state_of(self, sender: "WorkerView") -> bool:
        return sender.fingerprint == self.fingerprint or sender.profile.kin in self.profile.accepts_kin

    def is_backing_off(self, receiver: "WorkerView", now_s: float) -> bool:
        """Whether its link to the receiver has failed too often to be used now."""
        link = self.link_backoffs.get(receiver.address)
        return link is not None and now_s < link.until_s

    def can_send_to(self, receiver: "WorkerView", now_s: float) -> bool:
        return self.ready and receiver.takes_state_of(self) and not self.is_backing_off(receiver, now_s)


def decoders_first(workers: Sequence[WorkerView]) -> Sequence[WorkerView]:
    """The workers that decode, or all of them if none does."""
    return [worker for worker in workers if worker.role != "prefill"] or workers
