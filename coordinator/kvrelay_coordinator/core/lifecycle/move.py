"""One move of a running stream: what each event from its two workers means.

Nothing from the receiver is released before the tokens so far, the sender's manifest and the receiver's receipt agree.
Until then the sender has the stream, and goes on with it if anything fails.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.lifecycle.attempt import Expected, disagreement


class Send(NamedTuple):
    """The sender is to hand the stream to this lease."""

    grant: wpb.Grant


class Stay(NamedTuple):
    """The sender is to go on with the stream."""


class Arrived(NamedTuple):
    """The receiver has the stream. `events` are those that it has sent so far, its tokens among them."""

    receipt: wpb.Receipt
    events: list[wpb.DecodeResponse]


class Failed(NamedTuple):
    """The sender still has the stream, and will say no more of this move."""

    fault: Fault
    # The receiver's slot may hold state that nobody vouches for.
    needs_reset: bool


MoveAction = Send | Stay | Arrived | Failed


class Move:
    """Takes the events of both workers, and returns the actions that follow. The last is Arrived or Failed."""

    def __init__(self, expected: Callable[[], Expected]) -> None:
        """`expected` says what the state must be, given the tokens that the sender has sent by then."""
        self._expected = expected
        self._lease = b""
        self._manifest: wpb.StateSummary | None = None
        self._receipt: wpb.Receipt | None = None
        self._events: list[wpb.DecodeResponse] = []
        # Why it was called off, while the sender has yet to answer.
        self._fault: Fault | None = None
        self._is_over = False

    @property
    def awaits_receipt(self) -> bool:
        return self._manifest is not None and not self._is_over

    def on_receiver(self, event: wpb.DecodeResponse) -> list[MoveAction]:
        kind = event.WhichOneof("event")
        if self._is_over or self._fault:
            return []
        if kind == "fault":
            return self.call_off(Fault.from_proto(event.fault))
        if kind == "grant":
            self._lease = event.grant.lease
            return [Send(event.grant)]
        if kind == "receipt":
            self._receipt = event.receipt
            return self._verify()
        self._events.append(event)
        return []

    def on_sender(self, event: wpb.DecodeResponse) -> list[MoveAction]:
        """Takes `moved` or `move_failed`, one of which answers every Send."""
        if self._is_over:
            return []
        if event.HasField("move_failed"):
            return [self._fail(self._fault or Fault.from_proto(event.move_failed))]
        self._manifest = event.moved.state
        return [self._fail(self._fault)] if self._fault else self._verify()

    def call_off(self, fault: Fault) -> list[MoveAction]:
        """Takes a fault of the receiver's, or one that the caller noticed."""
        if self._is_over or self._fault:
            return []
        if not self._lease:
            return [self._fail(fault)]
        if self._manifest is not None:
            return [Stay(), self._fail(fault)]
        # The sender's answer may be on its way, and must not be taken for that of a later move.
        self._fault = fault
        return [Stay()]

    def _fail(self, fault: Fault) -> Failed:
        self._is_over = True
        return Failed(fault, needs_reset=bool(self._lease) and fault.reason is not Reason.UNMOVABLE)

    def _verify(self) -> list[MoveAction]:
        if self._manifest is None or self._receipt is None:
            return []
        if problem := disagreement(self._expected(), self._lease, self._manifest, self._receipt):
            return self.call_off(Fault(Reason.RECEIPT_MISMATCH, problem))
        self._is_over = True
        return [Arrived(self._receipt, self._events)]
