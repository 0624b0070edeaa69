"""One attempt at one choice: what each event from its workers means. It releases no token of unverified state."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Position
from kvrelay_coordinator.core.cluster.prompt import PromptKeys


class Side(Enum):
    PREFILL = auto()
    DECODE = auto()


class Phase(Enum):
    LEASING = auto()
    HANDING_OFF = auto()  # tokens are held back
    PREFILLING = auto()  # on the decode worker
    DECODING = auto()
    OVER = auto()


TRANSITIONS = {
    Phase.LEASING: {Phase.HANDING_OFF, Phase.PREFILLING, Phase.OVER},
    Phase.HANDING_OFF: {Phase.PREFILLING, Phase.DECODING, Phase.OVER},
    Phase.PREFILLING: {Phase.DECODING, Phase.OVER},
    Phase.DECODING: {Phase.OVER},
    Phase.OVER: set(),
}


class StartPrefill(NamedTuple):
    grant: wpb.Grant


class PrefillHere(NamedTuple):
    because: Fault


class Commit(NamedTuple):
    receipt: wpb.Receipt


class Release(NamedTuple):
    tokens: Sequence[wpb.Token]


class Abort(NamedTuple):
    fault: Fault
    side: Side
    # The phase that the fault ended.
    phase: Phase

    @property
    def needs_reset(self) -> bool:
        """Whether the slot must be reset, since it may hold state that nobody vouches for."""
        suspect = self.phase is Phase.HANDING_OFF or self.fault.reason is Reason.NON_FINITE_LOGITS
        return suspect and self.fault.reason not in (Reason.DECODE_LOST, Reason.REBALANCED, Reason.BUSY)


Action = StartPrefill | PrefillHere | Commit | Release | Abort


@dataclass(frozen=True)
class Expected:
    """What the request itself says that the state must be."""

    fingerprint: bytes
    n_tokens: int
    next_pos: Position
    last_page_key: bytes

    @classmethod
    def of(cls, prompt: PromptKeys, fingerprint: bytes) -> "Expected":
        keys = prompt.under(fingerprint)
        return cls(fingerprint, keys.n_tokens, keys.next_pos, keys.pages[-1])


def disagreement(expected: Expected, lease: bytes, manifest: wpb.StateSummary, receipt: wpb.Receipt) -> str | None:
    """What the request, the sender's manifest and the receiver's receipt differ in, if anything."""
    if receipt.lease != lease:
        return "the receipt is for another lease"
    facts = {
        "fingerprint": expected.fingerprint,
        "n_tokens": expected.n_tokens,
        "next_pos": expected.next_pos,
        "last_page_key": expected.last_page_key,
    }
    for name, account in (("manifest", manifest), ("receipt", receipt.state)):
        for fact, value in facts.items():
            if getattr(account, fact) != value:
                return f"the {name} and the request differ in {fact}"
    if not manifest.digests or manifest.digests != receipt.state.digests:
        return "the receipt and the manifest differ in their digests"
    if manifest.state_bytes != receipt.state.state_bytes:
        return "the receipt and the manifest differ in state_bytes"
    return None


class Attempt:
    """Takes the events of an attempt's two workers, and returns the actions that its driver is to carry out."""

    def __init__(self, expected: Expected, *, remote: bool, may_go_local: bool = True) -> None:
        self._expected, self._remote, self._may_go_local = expected, remote, may_go_local
        self.phase = Phase.LEASING
        self.lease = b""
        self._manifest: wpb.StateSummary | None = None
        self._receipt: wpb.Receipt | None = None
        self._held: list[wpb.Token] = []

    @property
    def awaits_receipt(self) -> bool:
        return self.phase is Phase.HANDING_OFF and self._manifest is not None

    def _become(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], f"{self.phase} cannot become {phase}"
        self.phase = phase

    def on_decode(self, event: wpb.DecodeResponse) -> list[Action]:
        kind = event.WhichOneof("event")
        if kind == "tokens":
            if self.phase is Phase.PREFILLING:
                self._become(Phase.DECODING)
            if self.phase is Phase.DECODING:
                return [Release(event.tokens.tokens)]
            self._held += event.tokens.tokens
        elif kind == "fault":
            return self.on_fault(Side.DECODE, Fault.from_proto(event.fault))
        elif kind == "grant" and self.phase is Phase.LEASING:
            self.lease = event.grant.lease
            self._become(Phase.HANDING_OFF if self._remote else Phase.PREFILLING)
            return [StartPrefill(event.grant)] if self._remote else []
        elif kind == "receipt" and self.phase is Phase.HANDING_OFF:
            self._receipt = event.receipt
            return self._verify()
        elif kind == "receipt":
            return self.on_fault(Side.DECODE, Fault(Reason.RECEIPT_MISMATCH, "the slot took state that nobody sent"))
        return []

    def on_prefill(self, event: wpb.PrefillResponse) -> list[Action]:
        if event.HasField("fault"):
            return self.on_fault(Side.PREFILL, Fault.from_proto(event.fault))
        if event.HasField("manifest") and self.phase is Phase.HANDING_OFF:
            self._manifest = event.manifest.state
            return self._verify()
        return []

    def on_fault(self, side: Side, fault: Fault) -> list[Action]:
        """Takes a fault that a worker reported or the caller noticed, such as a broken stream or a silence."""
        sender_done = self.phase is not Phase.HANDING_OFF or self._manifest is not None
        if self.phase is Phase.OVER or (side is Side.PREFILL and sender_done):
            return []
        refused = side is Side.PREFILL and fault.reason is Reason.BUSY and self._receipt is None and not self._held
        if refused and self._may_go_local:
            self._become(Phase.PREFILLING)  # nothing was sent, so the slot is as good as new
            return [PrefillHere(Fault(Reason.PREFILL_BUSY, fault.detail))]
        abort = Abort(fault, side, self.phase)
        self._become(Phase.OVER)
        return [abort]

    def finish(self) -> None:
        """The answer is complete: nothing that the workers say matters any more."""
        if self.phase is not Phase.OVER:
            self._become(Phase.OVER)

    def _verify(self) -> list[Action]:
        if self._manifest is None or self._receipt is None:
            return []
        if problem := disagreement(self._expected, self.lease, self._manifest, self._receipt):
            return self.on_fault(Side.DECODE, Fault(Reason.RECEIPT_MISMATCH, problem))
        self._become(Phase.DECODING)
        held, self._held = self._held, []
        return [Commit(self._receipt), Release(held)]
