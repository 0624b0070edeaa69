"""A vision projector, through llama.cpp's mtmd: it cuts an image into tiles, and encodes each tile into cells."""

import ctypes
import weakref
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from blake3 import blake3
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from kvrelay_common.cuts import Position, Tokens, tile_tokens
from kvrelay_worker.engine import library
from kvrelay_worker.engine.context import Patch
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

# Rows of RGB.
Pixels = NDArray[np.uint8]

_LARGE_SIDE = 2048


class Tiling:
    """One image as the model reads it: its tiles, among the text tokens that the model puts around them."""

    def __init__(self, chunks: Any, identity: bytes) -> None:
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)
        # Each tile's chunk, by the bytes of its tokens.
        self.tiles: dict[bytes, Any] = {}
        runs = []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk, count = mtmd.mtmd_input_chunks_get(chunks, index), ctypes.c_size_t()
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                text = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                runs.append(np.array(text[: count.value], np.int32))
                continue
            cells, positions = mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk)
            if not 0 < positions <= cells:
                raise EngineError(f"the projector makes {cells} cells at {positions} positions of it")
            runs.append(tile_tokens(identity + index.to_bytes(4, "little"), cells, positions))
            self.tiles[runs[-1].tobytes()] = chunk
        self.tokens: Tokens = np.concatenate(runs)


class Projector:
    """Turns images into cells. Any thread may tile. One at a time may encode, also while the engine evaluates."""

    def __init__(
        self, path: Path, digest: str, weights: Weights, threads: int, max_tokens: int | None, micro_batch_tokens: int
    ) -> None:
        mtmd.mtmd_helper_log_set(library.log_callback, None)
        self._width: int = llama_cpp.llama_model_n_embd_inp(weights.handle)
        self._open(path, weights, threads, max_tokens)
        self._causal = not mtmd.mtmd_decode_use_non_causal(self.handle, None)
        # Cells that attend to each other have to fit in one pass through the model.
        self._most_cells = None if self._causal else micro_batch_tokens
        if not self._causal:
            if max_tokens is None or max_tokens > micro_batch_tokens:
                mtmd.mtmd_free(self.handle)
                self._open(path, weights, threads, micro_batch_tokens)
            # The limit belongs in the name only as far as it changes what a large image becomes.
            max_tokens = len(self._tile(_LARGE_SIDE, _LARGE_SIDE, None, b"").tokens)
        self.name = blake3(f"{digest} {max_tokens}".encode()).hexdigest(16)

    def _open(self, path: Path, weights: Weights, threads: int, max_tokens: int | None) -> None:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = bool(weights.gpus), threads
        if weights.gpus:
            params.device = weights.devices[0].handle
        params.print_timings = params.warmup = False
        if max_tokens:
            params.image_max_tokens = max_tokens
        self.handle = mtmd.mtmd_init_from_file(bytes(path), weights.handle, params)
        if not self.handle:
            raise ModelError(f"llama.cpp cannot use {path} as this model's projector: {library.take_errors()}")
        if not mtmd.mtmd_support_vision(self.handle):
            raise ModelError(f"the projector {path} takes no images: pass --mmproj none")

    def tile(self, pixels: Pixels, content_hash: bytes) -> Tiling:
        """Scales and cuts an image as the model reads it. `content_hash` makes its tokens differ from any other's."""
        height, width, _ = pixels.shape
        return self._checked(self._tile(width, height, np.ascontiguousarray(pixels), self.name.encode() + content_hash))

    def tokens(self, width: int, height: int, content_hash: bytes) -> Tokens:
        """The tokens that `tile` gives for an image of that size, at none of its cost."""
        return self._checked(self._tile(width, height, None, self.name.encode() + content_hash)).tokens

    def _checked(self, tiling: Tiling) -> Tiling:
        if self._most_cells and (cells := max(map(len, tiling.tiles)) // 4) > self._most_cells:
            raise EngineError(f"its {cells} tokens must be evaluated at once: raise the workers' --ubatch-size")
        return tiling

    def _tile(self, width: int, height: int, pixels: Pixels | None, identity: bytes) -> Tiling:
        marker = mtmd.mtmd_get_marker(self.handle)
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
        data: Any = None if pixels is None else pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(width, height, data)
        chunks = mtmd.mtmd_input_chunks_init()
        try:
            if mtmd.mtmd_tokenize(self.handle, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1):
                mtmd.mtmd_input_chunks_free(chunks)
                raise EngineError(f"the projector cannot take it: {library.take_errors()}")
        finally:
            mtmd.mtmd_bitmap_free(bitmap)
        return Tiling(chunks, identity)

    def encode(self, tiling: Tiling, tile: Tokens, position: Position) -> Patch:
        """The cells of one tile, which starts at `position`."""
        if (chunk := tiling.tiles.get(tile.tobytes())) is None:
            raise EngineError("the prompt's image was tiled by another projector")
        if mtmd.mtmd_encode_chunk(self.handle, chunk):
            raise EngineError(f"the projector failed: {library.take_errors()}")
        embeddings = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.handle), (len(tile), self._width)).copy()
        image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
        places = (mtmd.mtmd_image_tokens_get_decoder_pos(image, position, cell) for cell in range(len(tile)))
        return Patch(embeddings, np.array([(at.t, at.y, at.x, at.z) for at in places], np.int32).T, self._causal)
