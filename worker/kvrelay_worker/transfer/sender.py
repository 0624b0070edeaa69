"""Streams sections to a peer's lease. Few are unacknowledged at a time, so a slow peer slows the source."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import grpc

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.process import cancel, first_of
from kvrelay_worker.state.sections import PAGE, Header, Section
from kvrelay_worker.transfer import shared
from kvrelay_worker.transfer.frames import Encoder, wire_size
from kvrelay_worker.transfer.links import Compression, Link

WINDOW_SECTIONS = 2


class Outgoing(NamedTuple):
    """A section, and how it is to be sent."""

    section: Section
    op: wpb.Op.ValueType
    # The receiver may not know the tokens of its page.
    with_tokens: bool = False


def add_to_manifest(manifest: wpb.StateSummary, header: Header) -> None:
    """Records a section that is being sent."""
    if header.kind == PAGE:
        manifest.n_tokens, manifest.next_pos, manifest.last_page_key = header.n_tokens, header.next_pos, header.key
    manifest.digests.append(header.digest)
    manifest.state_bytes += header.length


class _Unacknowledged:
    def __init__(self, raw_bytes: int, *, compressed: bool) -> None:
        self.raw_bytes, self.compressed = raw_bytes, compressed
        self.wire_bytes = 0
        self.segment: shared.Segment | None = None
        self.started_s = time.monotonic()


class Sender:
    """One Transfer call. It reports each section once the peer has acknowledged it."""

    def __init__(
        self,
        link: Link,
        encoder: Encoder,
        mode: Compression,
        report: Callable[[wpb.Sent], None],
        segments: shared.Segments | None = None,
    ) -> None:
        """With `segments`, large sections go through shared memory."""
        self._segments = segments
        self._link, self._encoder, self._mode, self._report = link, encoder, mode, report
        self._call = WorkerServiceStub(link.channel).Transfer()
        self._window = asyncio.Semaphore(WINDOW_SECTIONS)
        self._unacknowledged: deque[_Unacknowledged] = deque()

    async def send(self, sections: AsyncIterator[Outgoing]) -> None:
        """Returns once the peer has restored them all; else raises a Fault, the peer's own if it gave one."""
        writer, reader = asyncio.create_task(self._write(sections)), asyncio.create_task(self._read())
        try:
            for finished in await first_of(writer, reader):
                finished.result()
            await reader
        finally:
            self._call.cancel()
            await cancel(writer, reader)

    async def _write(self, sections: AsyncIterator[Outgoing]) -> None:
        # When the call has ended, the reader learns why.
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            async for section, op, with_tokens in sections:
                await self._window.acquire()
                sent = _Unacknowledged(len(section.data), compressed=self._link.meter.should_compress(self._mode))
                self._unacknowledged.append(sent)
                for frame in await self._frames(section, op, sent):
                    if with_tokens:
                        frame.section.tokens = section.header.tail
                    sent.wire_bytes += wire_size(frame)
                    await self._call.write(frame)
            await self._call.done_writing()

    async def _frames(
        self, section: Section, op: wpb.Op.ValueType, sent: _Unacknowledged
    ) -> Iterable[wpb.TransferRequest]:
        if self._segments and shared.MIN_SHARED_BYTES <= len(section.data) <= shared.MAX_SHARED_BYTES:
            with suppress(OSError):  # with no memory to share, the network still serves
                segment = self._segments.take()
                frames = await asyncio.to_thread(
                    list, self._encoder.frames(section, op, compress=False, segment=segment)
                )
                sent.segment, sent.compressed = segment, False
                return frames
        return self._encoder.frames(section, op, compress=sent.compressed)

    async def _read(self) -> None:
        last_ack_s = 0.0
        try:
            async for response in self._call:
                if response.HasField("restored"):
                    return
                if response.HasField("fault"):
                    raise Fault.from_proto(response.fault)
                if not self._unacknowledged:
                    continue
                sent, now_s = self._unacknowledged.popleft(), time.monotonic()
                if not response.ack.stalled_s:
                    seconds = now_s - max(sent.started_s, last_ack_s)
                    self._link.meter.record(sent.raw_bytes, sent.wire_bytes, seconds, compressed=sent.compressed)
                    self._link.meter.correct(sent.wire_bytes, now_s - sent.started_s)
                last_ack_s = now_s
                if self._segments and sent.segment:
                    self._segments.give_back(sent.segment)
                self._report(wpb.Sent(state_bytes=sent.raw_bytes, wire_bytes=sent.wire_bytes))
                self._window.release()
        except grpc.aio.AioRpcError as error:
            self._link.broken = True
            raise Fault(Reason.LINK_FAILED, f"{error.code().name}: {error.details()}") from None
        raise Fault(Reason.LINK_FAILED, "the peer ended the transfer without a verdict")
