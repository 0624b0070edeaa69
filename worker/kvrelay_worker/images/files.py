"""Reads an image file into the pixels that a person would see: upright, and on white where it is transparent."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kvrelay_worker.engine.projector import Pixels

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP")
# No projector reads more, and some take memory and time for all that they are given.
_USEFUL_SIDE = 4096

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is checked instead, before anything is decoded


class ImageError(Exception):
    """The message goes on from "the image"."""


def read_pixels(file: bytes) -> Pixels:
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise ImageError(f"has {width} x {height} pixels, above the limit of {MAX_PIXELS:,}")
            if max(width, height) > MAX_ASPECT * min(width, height):
                raise ImageError(f"has {width} x {height} pixels: one side may be at most {MAX_ASPECT} times the other")
            flat = _on_white(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG or WebP file") from None
    except ImageError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be decoded: {error}") from None
    flat.thumbnail((_USEFUL_SIDE, _USEFUL_SIDE))
    return np.asarray(flat)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
