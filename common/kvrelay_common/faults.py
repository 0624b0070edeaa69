"""The named reasons for which work is refused, stopped or done again. They appear in traces, logs and counters."""

from enum import StrEnum

from kvrelay.v1 import worker_pb2


class Reason(StrEnum):
    # A transfer was refused, or its state was not good.
    STALE_LEASE = "stale_lease"
    FINGERPRINT_MISMATCH = "fingerprint_mismatch"
    BAD_CHECKSUM = "bad_checksum"
    BAD_FRAME = "bad_frame"
    TRUNCATED = "truncated"
    BAD_LOGITS = "bad_logits"
    NON_FINITE_LOGITS = "non_finite_logits"
    NON_FINITE_STATE = "non_finite_state"
    RESTORE_FAILED = "restore_failed"
    RECEIPT_MISMATCH = "receipt_mismatch"
    LINK_FAILED = "link_failed"
    PULL_FAILED = "pull_failed"
    # A worker failed.
    PREFILL_LOST = "prefill_lost"
    DECODE_LOST = "decode_lost"
    ENGINE_FAILED = "engine_failed"
    LENDER_LOST = "lender_lost"
    CACHE_DAMAGED = "cache_damaged"
    MODEL_CHANGED = "model_changed"
    # Nothing is wrong with the request or the worker.
    BUSY = "busy"
    PREFILL_BUSY = "prefill_busy"
    PREFILL_UNAVAILABLE = "prefill_unavailable"
    DECODE_UNAVAILABLE = "decode_unavailable"
    PREEMPTED = "preempted"
    REBALANCED = "rebalanced"
    DRAINING = "draining"
    NEIGHBOUR_RESET = "neighbour_reset"
    SLOW_READER = "slow_reader"
    NO_CHECKPOINT = "no_checkpoint"
    NO_DRAFT_STATE = "no_draft_state"
    UNMOVABLE = "unmovable"
    MOVE_FAILED = "move_failed"
    OUTDATED_STATE = "outdated_state"
    WINDOW_REBUILT = "window_rebuilt"
    # The request cannot go on anywhere.
    GRAMMAR_FAILED = "grammar_failed"
    BAD_IMAGE = "bad_image"


class Fault(Exception):
    """A peer or its data let us down. Recovery acts on the reason; the detail is for people."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail

    def to_proto(self) -> worker_pb2.Fault:
        return worker_pb2.Fault(reason=self.reason, detail=self.detail)

    @classmethod
    def from_proto(cls, fault: worker_pb2.Fault) -> "Fault":
        try:
            return cls(Reason(fault.reason), fault.detail)
        except ValueError:  # a reason that only a newer worker knows
            return cls(Reason.ENGINE_FAILED, f"{fault.reason}: {fault.detail}")
