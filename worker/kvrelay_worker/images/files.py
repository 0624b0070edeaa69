"""Reads an image file into the pixels that a person would see: upright, and on white where it is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from kvrelay.errors import InvalidRequestError
from kvrelay_worker.engine.projector import Pixels

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# No projector reads more, and some take memory and time for all that they are given.
_USEFUL_SIDE = 4096
_QUARTER_TURNS = (5, 6, 7, 8)

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is checked instead, before anything is decoded


class ImageError(InvalidRequestError):
    """An image cannot be used. The message goes on from "the image"."""


class Header(NamedTuple):
    """What a file says of its image before any of it is decoded."""

    n_pixels: int
    # About the size of what `read_pixels` gives.
    width: int
    height: int


def read_header(file: bytes) -> Header:
    with _opened(file) as image:
        width, height = image.size
        # PNG's own method would decode the image, to look for EXIF data after it.
        if Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
    scale = min(1, _USEFUL_SIDE / max(width, height))
    return Header(width * height, round(width * scale), round(height * scale))


def read_pixels(file: bytes) -> Pixels:
    """Decodes the image, or the first frame of an animation. The largest takes most of a gigabyte meanwhile."""
    with _opened(file) as image:
        flat = _on_white(ImageOps.exif_transpose(image))
    flat.thumbnail((_USEFUL_SIDE, _USEFUL_SIDE))
    return np.asarray(flat)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise ImageError(f"has {width} x {height} pixels, above the limit of {MAX_PIXELS:,}")
            if max(width, height) > MAX_ASPECT * min(width, height):
                raise ImageError(f"has {width} x {height} pixels: one side may be at most {MAX_ASPECT} times the other")
            yield image
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG or WebP file, nor a GIF or BMP") from None
    except ImageError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be decoded: {error}") from None


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
