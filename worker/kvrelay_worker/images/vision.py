"""A worker's use of its projector. Encoding has a thread of its own, so that it never holds up a stream."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from blake3 import blake3

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.cuts import Cuts, Tokens
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Chain
from kvrelay_worker.engine.context import Patch
from kvrelay_worker.engine.projector import Projector, Tiling
from kvrelay_worker.errors import EngineError
from kvrelay_worker.images.files import ImageError, read_pixels

# A conversation sends all its images again with every turn.
_REMEMBERED_IMAGES = 1024
# Decoding the largest image takes most of a gigabyte.
_DECODERS = 2


def _tiles(tokens: Tokens) -> list[bytes]:
    return [tokens[tile.start : tile.stop].tobytes() for tile in Cuts(tokens).tiles()]


def image_ends(chain: Chain, images: Sequence[wpb.Image]) -> list[int]:
    """Where in the prompt the last tile of an image ends."""
    last = {tile for image in images for tile in _tiles(np.array(image.tokens, np.int32))[-1:]}
    return [tile.stop for tile in chain.cuts.tiles() if chain.tokens[tile.start : tile.stop].tobytes() in last]


class Vision:
    def __init__(self, projector: Projector) -> None:
        self.name, self._projector = projector.name, projector
        self._known: OrderedDict[bytes, Tokens] = OrderedDict()
        self._lock, self._decoders = threading.Lock(), threading.Semaphore(_DECODERS)
        self._encoder = ThreadPoolExecutor(1, "projector")

    def _tile(self, file: bytes) -> Tiling:
        with self._decoders:
            return self._projector.tile(read_pixels(file), blake3(file).digest())

    def tokens(self, file: bytes, field: str) -> Tokens:
        """Blocks. Any thread may ask."""
        key = blake3(file).digest()
        if (tokens := self._known.get(key)) is None:
            try:
                tokens = self._tile(file).tokens
            except ImageError as error:
                raise InvalidRequestError(f"{field}: the image {error}", field=field) from None
            except EngineError as error:
                raise InvalidRequestError(f"{field}: the image cannot be used: {error}", field=field) from None
        with self._lock:
            self._known[key] = tokens
            self._known.move_to_end(key)
            if len(self._known) > _REMEMBERED_IMAGES:
                self._known.popitem(last=False)
        return tokens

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
                    tiling = await asyncio.to_thread(self._tile, image.file)
                position = chain.cuts.position(place.start)
                yield (
                    place.start,
                    await loop.run_in_executor(self._encoder, self._projector.encode, tiling, tile, position),
                )
        except (ImageError, EngineError) as error:
            raise Fault(Reason.ENGINE_FAILED, f"cannot encode an image: {error}") from None
