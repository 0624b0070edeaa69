"""A worker's use of its projector. Encoding has a thread of its own, so that it never holds up a stream."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from blake3 import blake3

from kvrelay.errors import UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.cuts import Cuts, Tokens
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Chain
from kvrelay_worker.engine.context import Patch
from kvrelay_worker.engine.projector import Pixels, Projector, Tiling
from kvrelay_worker.errors import EngineError
from kvrelay_worker.helpers import HelperEndedError, Helpers
from kvrelay_worker.images.files import Header, ImageError, read_header, read_pixels

T = TypeVar("T")

# A conversation sends all its images again with every turn.
_REMEMBERED_IMAGES = 1024
# Rough costs of decoding. They put the largest images, which take most of a gigabyte, into the narrowest lane.
_PIXEL_S, _BYTE_S = 1e-7, 1e-8


def _header(_: object, file: bytes) -> Header:
    return read_header(file)


def _pixels(_: object, file: bytes) -> Pixels:
    return read_pixels(file)


def _decoded_size(_: object, file: bytes) -> tuple[int, ...]:
    return tuple(read_pixels(file).shape[:2])


async def _hash(file: bytes) -> bytes:
    return await asyncio.to_thread(lambda: blake3(file).digest())


def _tiles(tokens: Tokens) -> list[bytes]:
    return [tokens[tile.start : tile.stop].tobytes() for tile in Cuts(tokens).tiles()]


def image_ends(chain: Chain, images: Sequence[wpb.Image]) -> list[int]:
    """Where in the prompt the last tile of an image ends."""
    last = {tile for image in images for tile in _tiles(np.array(image.tokens, np.int32))[-1:]}
    return [tile.stop for tile in chain.cuts.tiles() if chain.tokens[tile.start : tile.stop].tobytes() in last]


class Estimate(NamedTuple):
    """What an image's header promises."""

    tokens: Tokens
    n_pixels: int


class Vision:
    """Turns image files into tokens, and into cells. Files are only ever parsed in helper processes.

    Its methods are for the event loop. `estimate` and `tokens` raise ImageError.
    """

    def __init__(self, projector: Projector, helpers: Helpers) -> None:
        self.name, self._projector, self._helpers = projector.name, projector, helpers
        # The images that have been decoded once, by their hash.
        self._known: OrderedDict[bytes, Estimate] = OrderedDict()
        self._encoder = ThreadPoolExecutor(1, "projector")

    async def estimate(self, file: bytes) -> Estimate:
        """Decodes nothing, so a damaged image passes, and the tokens may be a few more or fewer than the true ones."""
        key = await _hash(file)
        if known := self._known.get(key):
            return known
        header = await self._in_helper(_header, file, 0)
        return Estimate(await self._tokens_for(header.width, header.height, key), header.n_pixels)

    async def tokens(self, file: bytes) -> Tokens:
        """The image's tokens. The first time, it is decoded to show that it can be."""
        key = await _hash(file)
        if (known := self._known.get(key)) is None:
            n_pixels = (await self._in_helper(_header, file, 0)).n_pixels
            height, width = await self._in_helper(_decoded_size, file, n_pixels)
            known = self._known[key] = Estimate(await self._tokens_for(width, height, key), n_pixels)
        self._known.move_to_end(key)
        if len(self._known) > _REMEMBERED_IMAGES:
            self._known.popitem(last=False)
        return known.tokens

    async def _tokens_for(self, width: int, height: int, key: bytes) -> Tokens:
        try:
            return await asyncio.to_thread(self._projector.tokens, width, height, key)
        except EngineError as error:
            raise ImageError(f"cannot be used: {error}") from None

    async def _in_helper(self, function: Callable[[object, bytes], T], file: bytes, n_pixels: int) -> T:
        try:
            return await self._helpers.run(function, file, expected_s=n_pixels * _PIXEL_S + len(file) * _BYTE_S)
        except HelperEndedError as error:
            raise ImageError(f"cannot be decoded: that {error}") from None

    async def _tile(self, file: bytes) -> Tiling:
        n_pixels = (await self._in_helper(_header, file, 0)).n_pixels
        pixels = await self._in_helper(_pixels, file, n_pixels)
        return await asyncio.to_thread(self._projector.tile, pixels, await _hash(file))

    async def encode(self, chain: Chain, images: Sequence[wpb.Image], after: int) -> AsyncIterator[tuple[int, Patch]]:
        """Each tile beyond the first `after` tokens, with the index of its first token."""
        loop = asyncio.get_running_loop()
        owners = {tile: image for image in images for tile in _tiles(np.array(image.tokens, np.int32))}
        tiling: Tiling | None = None
        try:
            for place in chain.cuts.tiles(after):
                tile = chain.tokens[place.start : place.stop]
                if tiling is None or tile.tobytes() not in tiling.tiles:
                    if (image := owners.get(tile.tobytes())) is None:
                        raise Fault(Reason.BAD_IMAGE, "the prompt has an image whose file was not sent")
                    tiling = await self._tile(image.file)
                position = chain.cuts.position(place.start)
                yield (
                    place.start,
                    await loop.run_in_executor(self._encoder, self._projector.encode, tiling, tile, position),
                )
        except (ImageError, EngineError, UnavailableError) as error:
            raise Fault(Reason.ENGINE_FAILED, f"cannot encode an image: {error}") from None
