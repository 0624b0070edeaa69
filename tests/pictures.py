"""Images for tests, and the comparison of an answer about them with an unsplit run."""

import functools
import io
import itertools

import numpy as np
from blake3 import blake3
from PIL import Image

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker import models
from kvrelay_worker.engine.projector import Projector
from kvrelay_worker.engine.sampler import log_softmax
from kvrelay_worker.images.files import read_pixels
from support import bare_context, drift_from, weights_of

_seeds = itertools.count()


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(width=168, height=112):
    return Image.fromarray(np.random.default_rng(next(_seeds)).integers(0, 256, (height, width, 3), np.uint8))


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


@functools.cache
def _projector(model, path):
    digest = models.weights_digest(models.ModelFiles("", (path,)))
    return Projector(path, digest, weights_of(model), 1, None, PAGE_TOKENS)


def image_drift(model, mmproj, prompt, files, answer):
    """llama.cpp's own helper evaluates the images, and counts their positions."""
    projector = _projector(model, mmproj)
    with bare_context(model, len(prompt) + len(answer.tokens)) as reference:
        for file in files:
            reference.show(projector, projector.tile(read_pixels(file), blake3(file).digest()))
        return drift_from([log_softmax(row) for row in reference.logits(prompt, answer.tokens)], answer)
