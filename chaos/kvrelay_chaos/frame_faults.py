"""An encoder that damages one transfer for each fault armed. The detail `section` says which section, from zero."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
import zstandard

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_chaos.switchboard import Switchboard
from kvrelay_worker.engine.context import Blob
from kvrelay_worker.state.sections import LOGITS, Section, digest_of
from kvrelay_worker.transfer.frames import Encoder
from kvrelay_worker.transfer.shared import Segment

FRAME_FAULTS = (
    "flipped_bit",
    "truncated_frame",
    "dropped_frame",
    "repeated_frame",
    "reordered_frames",
    "late_frame",
    "bomb",
    "stale_lease",
    # Every checksum is made good again, so only the receipt and the manifest disagree.
    "forged_section",
)
# Unlike one flipped bit, this is enough to move the logits if no checksum stops it.
GROSS_FAULTS = ("garbled_frame",)
LOGITS_FAULTS = ("missing_logits", "short_logits", "nan_logits", "infinite_logits")

_BOMB_BYTES = 256 << 20
_FRAMES_PER_DAMAGED_SECTION = 3


def _with_data(section: Section, data: Blob) -> Section:
    return Section(replace(section.header, length=len(data), digesting=digest_of(data)), data)


def _repack(frame: wpb.TransferRequest, payload: bytes) -> None:
    frame.payload, frame.checksum = payload, xxhash.xxh3_64_intdigest(payload)


class FaultyEncoder(Encoder):
    def __init__(self, switchboard: Switchboard, lease: bytes, fingerprint: bytes) -> None:
        super().__init__(lease, fingerprint)
        self._switchboard = switchboard
        self._taken: tuple[str, dict[str, Any]] | None = None
        self._sections = 0
        self._late: list[wpb.TransferRequest] = []

    def frames(
        self, section: Section, op: wpb.Op.ValueType, *, compress: bool, segment: Segment | None = None
    ) -> Iterator[wpb.TransferRequest]:
        if not self._sections:
            self._taken = self._switchboard.take(*FRAME_FAULTS, *GROSS_FAULTS, *LOGITS_FAULTS)
        self._sections += 1
        late, self._late = self._late, []
        fault, details = self._taken or ("", {})
        # The logits come last, so a fault that has not struck by then strikes there.
        due = fault not in LOGITS_FAULTS and self._sections > details.get("section", 0) and len(section.data) > 0
        if fault and (due or section.header.kind == LOGITS):
            self._taken = None
            yield from self._damaged(fault, details, section, op)
        else:
            yield from super().frames(section, op, compress=compress, segment=segment)
        yield from late

    def _damaged(
        self, fault: str, details: dict[str, Any], section: Section, op: wpb.Op.ValueType
    ) -> list[wpb.TransferRequest]:
        data = section.data.copy()
        if fault == "missing_logits":
            return []
        if fault == "short_logits":
            section = _with_data(section, data[:-4])
        elif fault in ("nan_logits", "infinite_logits"):
            data.view(np.float32)[3] = np.nan if fault == "nan_logits" else np.inf
            section = _with_data(section, data)
        elif fault == "forged_section":
            data[len(data) // 8 * 4] ^= 1
            section = _with_data(section, data)

        whole_frame = self._payload_bytes
        self._payload_bytes = min(whole_frame, -(-len(data) // _FRAMES_PER_DAMAGED_SECTION))
        frames = list(super().frames(section, op, compress=False))
        self._payload_bytes = whole_frame
        victim = frames[1]
        if fault == "flipped_bit":
            victim.payload = bytes([victim.payload[0] ^ 1]) + victim.payload[1:]
        elif fault == "garbled_frame":
            count = len(victim.payload) // 4
            victim.payload = bytes(count) + victim.payload[count:]
        elif fault == "truncated_frame":
            _repack(victim, victim.payload[:-1])
        elif fault == "dropped_frame":
            del frames[-1]
        elif fault == "repeated_frame":
            frames.insert(1, victim)
        elif fault == "reordered_frames":
            frames[0], frames[1] = victim, frames[0]
        elif fault == "late_frame":
            self._late = [frames.pop()]
        elif fault == "bomb":
            victim.codec = wpb.CODEC_ZSTD_PLANES
            _repack(victim, zstandard.compress(bytes(_BOMB_BYTES), 1))
        elif fault == "stale_lease":
            for frame in frames:
                frame.lease = bytes.fromhex(details.get("lease", "00" * 16))
        return frames
