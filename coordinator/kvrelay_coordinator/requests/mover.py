"""The I/O of a move: it leases a slot on the receiver, and carries out what the core's Move asks."""

import asyncio
from collections.abc import Callable, Sequence

from kvrelay.errors import KvrelayError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.lifecycle.attempt import Expected
from kvrelay_coordinator.core.lifecycle.move import Arrived, Failed, Move, MoveAction, Send, Stay
from kvrelay_coordinator.fleet.connection import Connection
from kvrelay_coordinator.requests.choice import Choice
from kvrelay_coordinator.requests.lease import Lease


class Mover:
    """Holds the receiver's lease until the move ends. The lease is then the business of `ended`, as is the sender's."""

    def __init__(
        self,
        choice: Choice,
        work: wpb.Work,
        sender: Lease,
        receiver: Connection,
        ended: Callable[[Lease, Arrived | Failed], None],
    ) -> None:
        """`work` is the attempt's."""
        self._sender, self._ended, self._silence_s = sender, ended, choice.services.fleet.silence_s
        fingerprint = work.fingerprint
        self._move = Move(lambda: Expected.of(choice.slot_tokens(), fingerprint))
        self._receipt_timer: asyncio.TimerHandle | None = None
        opening = choice.opening(work, local=False)
        opening.moving, opening.work.source_address = True, ""
        del opening.work.images[:]
        self.lease = Lease(receiver, opening, self)

    def on_answer(self, event: wpb.DecodeResponse) -> None:
        """Takes the sender's `moved` or `move_failed`."""
        self._act(self._move.on_sender(event))
        if self._move.awaits_receipt:
            # The receiver sent its receipt before it answered the sender, so this is not a wait for any work.
            late = Fault(Reason.RECEIPT_MISMATCH, "no receipt came")
            self._receipt_timer = asyncio.get_running_loop().call_later(2 * self._silence_s, self._call_off, late)

    def abandon(self) -> None:
        """Stops acting, and leaves the receiver's lease to the caller."""
        self.lease.holder = None
        if self._receipt_timer:
            self._receipt_timer.cancel()

    def on_event(self, event: wpb.DecodeResponse) -> None:
        self._act(self._move.on_receiver(event))

    def on_tokens(self, tokens: Sequence[wpb.Token], now_s: float) -> None:
        self.on_event(wpb.DecodeResponse(tokens=wpb.Tokens(tokens=tokens)))

    def on_end(self, loss: str | None) -> None:
        self._call_off(Fault(Reason.MOVE_FAILED, f"the receiver was lost: {loss or 'its stream ended early'}"))

    def on_error(self, error: Exception) -> None:
        if isinstance(error, KvrelayError):
            self._call_off(Fault(Reason.MOVE_FAILED, "the receiver found the request invalid"))
        elif self._sender.holder:
            self._sender.holder.on_error(error)

    def _call_off(self, fault: Fault) -> None:
        self._act(self._move.call_off(fault))

    def _act(self, actions: list[MoveAction]) -> None:
        for action in actions:
            if isinstance(action, Send):
                order = wpb.Move(address=self.lease.worker.view.peer_address, grant=action.grant)
                self._sender.send(wpb.DecodeRequest(move=order))
            elif isinstance(action, Stay):
                self._sender.send(wpb.DecodeRequest(stay=wpb.Stay()))
            else:
                self.abandon()
                self._ended(self.lease, action)
