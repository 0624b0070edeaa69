"""Connections to other workers, and what has been measured of each."""

import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

from kvrelay._credentials import Credentials
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.limits import ASSUMED_LINK_BYTES_PER_S
from kvrelay_common.network import open_channel, split_address
from kvrelay_worker.transfer import shared

Compression = Literal["auto", "on", "off"]

_MAX_IDLE_LINKS = 64
# Packing and unpacking together, on one core of an ordinary CPU.
_CODEC_BYTES_PER_S = 500e6
# A small section measures the round trip, not the link, unless it takes far longer than one.
_MIN_SAMPLE_BYTES, _MIN_SLOW_SAMPLE_BYTES, _SLOW_SAMPLE_S = 512 << 10, 32 << 10, 0.1
_SAMPLES = 4
_SMOOTHING = 0.3
# A link that seemed slow is avoided, and so is never measured again unless its speed is forgotten.
_REPORT_FOR_S = 60.0


class LinkMeter:
    """Learns a link's speed, and what compression saves on it, from the sections that cross it."""

    def __init__(self) -> None:
        self._speeds: deque[float] = deque(maxlen=_SAMPLES)
        self.measured_s = 0.0
        self._saving = 0.15  # of f16 state, until this model's has been measured

    @property
    def bytes_per_s(self) -> float | None:
        """The best of the last few: a busy process or a new connection only ever makes a link look slower."""
        return max(self._speeds) if len(self._speeds) > 1 else None

    def record(self, raw_bytes: int, wire_bytes: int, seconds: float, *, compressed: bool) -> None:
        if raw_bytes < (_MIN_SLOW_SAMPLE_BYTES if seconds > _SLOW_SAMPLE_S else _MIN_SAMPLE_BYTES) or seconds <= 0:
            return
        self._speeds.append(wire_bytes / seconds)
        self.measured_s = time.monotonic()
        if compressed:
            self._saving += _SMOOTHING * (1 - wire_bytes / raw_bytes - self._saving)

    def correct(self, wire_bytes: int, round_trip_s: float) -> None:
        """Takes the least speed that a section has proved. Of small sections `record` sees only those that stalled."""
        if self.bytes_per_s and 0 < round_trip_s < wire_bytes / self.bytes_per_s:
            self._speeds.append(wire_bytes / round_trip_s)

    def seconds_for(self, state_bytes: int) -> float:
        return state_bytes / (self.bytes_per_s or ASSUMED_LINK_BYTES_PER_S)

    def should_compress(self, mode: Compression) -> bool:
        """With `auto`: when the link would spend longer on the bytes saved than the codec spends on all of them."""
        if mode != "auto":
            return mode == "on"
        return self.bytes_per_s is not None and self._saving / self.bytes_per_s > 1 / _CODEC_BYTES_PER_S


class Link:
    """The channel to one peer, and its meter."""

    def __init__(self, address: str, credentials: Credentials | None) -> None:
        self.channel = open_channel(address, credentials)
        self.meter = LinkMeter()
        self.users = 0
        # A channel that failed to connect refuses calls for a while, even if the peer is back.
        self.broken = False


class Links:
    """Keeps a link to each peer that was used lately."""

    def __init__(
        self, compression: Compression, credentials: Credentials | None = None, *, shared_at: str | None = None
    ) -> None:
        """`shared_at` is the address that this worker listens on, if it may share memory with its peers."""
        self.compression, self._credentials = compression, credentials
        self._links: OrderedDict[str, Link] = OrderedDict()
        self._segments = shared.Segments()
        # For this worker's grants. A peer that can read the empty segment is on this host.
        self.offer: wpb.SharingOffer | None = None
        if shared_at and shared.IS_SUPPORTED:
            with suppress(OSError):  # a sandbox forbids it
                self._proof = shared.Segment()
                self.offer = wpb.SharingOffer(proof=self._proof.name, port=split_address(shared_at)[1])

    def segments_for(self, grant: wpb.Grant, address: str) -> shared.Segments | None:
        """The shared memory for a transfer to that lease, or None if its bytes must cross the network.

        They do so where the address has another port than the peer listens on, since its operator has put something
        in between.
        """
        offer = grant.sharing
        wanted = self.offer is not None and self.compression != "on" and grant.HasField("sharing")
        if wanted and address.endswith(f":{offer.port}") and shared.is_on_this_host(offer.proof):
            return self._segments
        return None

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Link]:
        """Lends the link to that address. One that is marked as broken is closed after its last use."""
        link = self._links.pop(address, None) or Link(address, self._credentials)
        self._links[address] = link
        link.users += 1
        try:
            yield link
        finally:
            link.users -= 1
            if link.broken and self._links.get(address) is link:
                del self._links[address]
            if link.broken and not link.users:
                await link.channel.close()
            idle = [address for address, other in self._links.items() if not other.users]
            if len(idle) > _MAX_IDLE_LINKS:
                await self._links.pop(idle[0]).channel.close()

    def speeds(self) -> dict[str, float]:
        """Bytes per second, by address, for the links that were measured lately."""
        since_s = time.monotonic() - _REPORT_FOR_S
        meters = {address: link.meter for address, link in self._links.items() if link.meter.measured_s > since_s}
        return {address: meter.bytes_per_s for address, meter in meters.items() if meter.bytes_per_s}

    async def close(self) -> None:
        while self._links:
            await self._links.popitem()[1].channel.close()
