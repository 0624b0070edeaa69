"""Cuts sections into frames and puts them together again. No field of a frame is trusted before it is checked."""

from collections.abc import Callable, Iterator

import numpy as np
import xxhash
import zstandard

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.limits import MAX_FRAME_BYTES
from kvrelay_worker.engine.context import Blob
from kvrelay_worker.state import buffers
from kvrelay_worker.state.sections import Header, Section
from kvrelay_worker.transfer import shared

# Leaves room for the other fields, and is even, so that every frame starts on a whole 16-bit value.
MAX_PAYLOAD_BYTES = MAX_FRAME_BYTES - 1024
# About what a frame takes beside its section's header and its payload.
_ENVELOPE_BYTES = 64


def wire_size(frame: wpb.TransferRequest) -> int:
    """The size of a frame as sent, with the bytes that it names in shared memory."""
    if frame.codec != wpb.CODEC_RAW:
        return frame.ByteSize()
    # ByteSize would serialize the whole payload.
    return frame.raw_length + frame.section.ByteSize() + _ENVELOPE_BYTES


class Encoder:
    """Numbers, packs and checksums the frames of one transfer."""

    def __init__(self, lease: bytes, fingerprint: bytes, payload_bytes: int = MAX_PAYLOAD_BYTES) -> None:
        self._lease, self._fingerprint, self._payload_bytes = lease, fingerprint, payload_bytes
        self._sequence = 0
        self._compressor = zstandard.ZstdCompressor(level=1)

    def frames(
        self, section: Section, op: wpb.Op.ValueType, *, compress: bool, segment: shared.Segment | None = None
    ) -> Iterator[wpb.TransferRequest]:
        """Cuts a section into frames. With a `segment`, its bytes go there, and one frame names them."""
        header = section.header.to_proto()
        if segment:
            segment.write(section.data)
            frame = self._frame(op, header, 0, len(section.data), xxhash.xxh3_64_intdigest(section.data.data))
            frame.shared.CopyFrom(segment.name)
            yield frame
            return
        for offset in range(0, max(len(section.data), 1), self._payload_bytes):
            raw = section.data[offset : offset + self._payload_bytes]
            packed = self._pack(raw) if compress else None
            payload = raw.tobytes() if packed is None else packed
            frame = self._frame(op, header, offset, len(raw), xxhash.xxh3_64_intdigest(payload))
            frame.payload = payload
            if packed is not None:
                frame.codec = wpb.CODEC_ZSTD_PLANES
            yield frame

    def _frame(
        self, op: wpb.Op.ValueType, header: wpb.SectionHeader, offset: int, raw_length: int, checksum: int
    ) -> wpb.TransferRequest:
        self._sequence += 1
        return wpb.TransferRequest(
            op=op,
            lease=self._lease,
            fingerprint=self._fingerprint,
            sequence=self._sequence - 1,
            section=header,
            offset=offset,
            raw_length=raw_length,
            codec=wpb.CODEC_RAW,
            checksum=checksum,
        )

    def _pack(self, raw: Blob) -> bytes | None:
        # The low bytes of 16-bit floats are noise. Set apart, zstd skips them and does better on the high bytes.
        packed = self._compressor.compress(np.concatenate([raw[0::2], raw[1::2]]).data)
        return packed if len(packed) < len(raw) else None


def _check_checksum(frame: wpb.TransferRequest, payload: bytes | memoryview) -> None:
    if xxhash.xxh3_64_intdigest(payload) != frame.checksum:
        raise Fault(Reason.BAD_CHECKSUM, f"frame {frame.sequence} does not match its checksum")


class Decoder:
    """Checks the frames of one transfer, and joins them into sections. After a Fault it is of no further use."""

    def __init__(self, lease: bytes, fingerprint: bytes, admit: Callable[[wpb.SectionHeader], Header]) -> None:
        """`admit` raises a Fault for a section that is not wanted, or not at that length."""
        self._lease, self._fingerprint, self._admit = lease, fingerprint, admit
        self._sequence = self._filled = 0
        self._open: tuple[wpb.SectionHeader, Section] | None = None
        self._decompressor = zstandard.ZstdDecompressor()
        self._shared = shared.Reader()
        self.op = wpb.OP_STATE_PUT

    def feed(self, frame: wpb.TransferRequest) -> Section | None:
        """Returns the section that this frame completes. A shared frame is a whole section, so it may take long."""
        is_shared = frame.HasField("shared")
        self._check_envelope(frame)
        payload = frame.payload
        if not is_shared:
            _check_checksum(frame, payload)
        if self._open is None:
            header = self._admit(frame.section)
            self._open, self._filled = (frame.section, Section(header, buffers.take(header.length))), 0
        expected, section = self._open
        end = self._filled + frame.raw_length
        if frame.section != expected or frame.offset != self._filled:
            raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence} does not continue {section.header}")
        most_bytes = shared.MAX_SHARED_BYTES if is_shared else MAX_PAYLOAD_BYTES
        if frame.raw_length > most_bytes or end > expected.length or (expected.length and not frame.raw_length):
            raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence} claims {frame.raw_length} bytes")
        if is_shared:
            self._copy_shared(frame, section.data[self._filled : end])
        else:
            self._unpack(frame, payload, section.data[self._filled : end])
        self._sequence, self._filled, self.op = self._sequence + 1, end, frame.op
        if end < expected.length:
            return None
        self._open = None
        return section

    def finish(self) -> None:
        """Raises a Fault if the last section is not whole."""
        if self._open:
            raise Fault(Reason.TRUNCATED, f"the stream ended inside {self._open[1].header}")

    def _check_envelope(self, frame: wpb.TransferRequest) -> None:
        if frame.lease != self._lease:
            raise Fault(Reason.STALE_LEASE, f"frame {frame.sequence} is for another lease")
        if frame.fingerprint != self._fingerprint:
            raise Fault(Reason.FINGERPRINT_MISMATCH, "the state comes from another model or other settings")
        if frame.sequence != self._sequence:
            raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence} came in place of frame {self._sequence}")
        if frame.op not in (self.op, wpb.OP_DECODE_APPLY):
            raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence} has the wrong operation")

    def _copy_shared(self, frame: wpb.TransferRequest, target: Blob) -> None:
        try:
            n_bytes = self._shared.read(frame.shared, target)
        except OSError as error:
            raise Fault(
                Reason.LINK_FAILED, f"cannot read the shared memory of frame {frame.sequence}: {error}"
            ) from None
        if n_bytes != len(target):
            raise Fault(Reason.TRUNCATED, f"frame {frame.sequence} has {n_bytes} of {len(target)} bytes")
        _check_checksum(frame, target.data)

    def _unpack(self, frame: wpb.TransferRequest, payload: bytes, target: Blob) -> None:
        if frame.codec == wpb.CODEC_RAW:
            if len(payload) != len(target):
                raise Fault(Reason.TRUNCATED, f"frame {frame.sequence} has {len(payload)} of {len(target)} bytes")
            target[:] = np.frombuffer(payload, np.uint8)
            return
        try:
            # zstd allocates the size that the payload declares, and fails rather than write past it.
            if frame.codec != wpb.CODEC_ZSTD_PLANES or zstandard.frame_content_size(payload) != len(target):
                raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence} does not unpack to {len(target)} bytes")
            planes = np.frombuffer(self._decompressor.decompress(payload, allow_extra_data=False), np.uint8)
        except zstandard.ZstdError as error:
            raise Fault(Reason.BAD_FRAME, f"frame {frame.sequence}: {error}") from None
        half = (len(target) + 1) // 2
        target[0::2], target[1::2] = planes[:half], planes[half:]
