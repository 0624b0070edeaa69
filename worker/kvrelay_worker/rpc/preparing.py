"""The calls that need a tokenizer, a template or an image decoder. Their work is done in helper processes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from kvrelay.errors import InvalidRequestError, UnavailableError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.chats import ImagePart, images_in
from kvrelay_common.runs import has_long_run
from kvrelay_worker.helpers import HelperEndedError, Helpers
from kvrelay_worker.images.files import ImageError
from kvrelay_worker.images.vision import Vision
from kvrelay_worker.prompts import Prompter
from kvrelay_worker.prompts.tokenizer import too_long

T = TypeVar("T")

# Rough costs, which choose a call's lane and its limit.
_BYTE_S, _GRAMMAR_S, _LONG_RUN_S = 1e-6, 0.05, 2.0
# An image above this size takes a second or more to decode, so a chat's total of them is limited.
_HUGE_PIXELS, _MAX_HUGE_PIXELS = 4096 * 4096, 1_000_000_000


class _Model(Protocol):
    """A loaded model of any kind."""

    @property
    def helpers(self) -> Helpers: ...
    @property
    def vision(self) -> Vision | None: ...


async def prepare(runtime: _Model, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
    """Answers Prepare. Cancelling it stops its work."""
    if not request.projector:
        return await _prepare(runtime.helpers, request, ())
    if runtime.vision is None or runtime.vision.name != request.projector:
        raise UnavailableError("the worker now has another projector")
    return await _prepare_with_images(runtime.helpers, runtime.vision, request)


async def prepare_inputs(
    helpers: Helpers, request: wpb.PrepareInputsRequest, context_tokens: int
) -> wpb.PrepareInputsResponse:
    """Answers PrepareInputs. An input may have at most `context_tokens`."""
    # A query is tokenized with each document.
    expected_s = (request.ByteSize() + len(request.inputs) * min(len(request.query), context_tokens)) * _BYTE_S
    field = "documents" if request.HasField("query") else "inputs"
    return await _run(helpers, Prompter.prepare_inputs, (request, context_tokens), expected_s, field)


async def spell(helpers: Helpers, request: wpb.SpellRequest) -> wpb.SpellResponse:
    """Answers Spell."""
    return await _run(helpers, Prompter.spell, (request,), 4 * len(request.tokens) * _BYTE_S, "tokens")


async def _prepare_with_images(helpers: Helpers, vision: Vision, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
    """Decodes no image until the chat is known to fit, which the sizes in their headers are enough to tell."""
    images = images_in(request.prompt)
    files = [image.part.image for image in images]
    for image in images:
        image.part.image = b""  # The template has no use for it.
    tokens: list[list[int]] = []
    n_tokens = huge_pixels = 0
    for image, file in zip(images, files, strict=True):
        try:
            estimate = await vision.estimate(file)
            huge_pixels += estimate.n_pixels if estimate.n_pixels > _HUGE_PIXELS else 0
            if huge_pixels > _MAX_HUGE_PIXELS:
                raise ImageError(f"takes the chat's images of over {_HUGE_PIXELS:,} pixels above {_MAX_HUGE_PIXELS:,}")
            tokens.append(estimate.tokens.tolist())
        except ImageError as error:
            tokens.append(_rejected(image, str(error)))
        if 0 < request.context_tokens < (n_tokens := n_tokens + len(tokens[-1])):
            raise too_long(n_tokens * len(images) // len(tokens), request.context_tokens, "messages", exact=False)

    response = await _prepare(helpers, request, list(filter(None, tokens)))
    if 0 < request.context_tokens <= len(response.tokens):
        raise too_long(len(response.tokens), request.context_tokens, "messages")
    decoded: list[list[int]] = []
    for image, file, estimated in zip(images, files, tokens, strict=True):
        try:
            decoded.append((await vision.tokens(file)).tolist() if estimated else [])
        except ImageError as error:
            decoded.append(_rejected(image, str(error)))
    if decoded != tokens:
        response = await _prepare(helpers, request, list(filter(None, decoded)))
    # One entry for each image of the request, also for those that became text.
    del response.images[:]
    response.images.extend(pb.TokenIds(ids=ids) for ids in decoded)
    return response


def _rejected(image: ImagePart, problem: str) -> list[int]:
    image.reject(problem)
    return []


async def _prepare(helpers: Helpers, request: wpb.PrepareRequest, images: Sequence[list[int]]) -> wpb.PrepareResponse:
    data = request.SerializeToString()
    expected_s = len(data) * _BYTE_S
    if expected_s < _LONG_RUN_S and has_long_run(data):
        expected_s = _LONG_RUN_S
    if request.prompt.chat.tools or request.constraint.WhichOneof("kind"):
        expected_s += _GRAMMAR_S
        await helpers.share(Prompter.warm)
    field = "messages" if request.prompt.HasField("chat") else "prompt"
    return await _run(helpers, _prepare_in_helper, (data, images), expected_s, field)


def _prepare_in_helper(prompter: Prompter, data: bytes, images: Sequence[list[int]]) -> wpb.PrepareResponse:
    return prompter.prepare(wpb.PrepareRequest.FromString(data), images)


async def _run(
    helpers: Helpers, function: Callable[..., T], arguments: tuple[Any, ...], expected_s: float, field: str
) -> T:
    try:
        return await helpers.run(function, *arguments, expected_s=expected_s)
    except HelperEndedError as error:
        cause = "The usual causes are a very long run of like characters, and a template or grammar that does not end"
        raise InvalidRequestError(f"the request cannot be read: that {error}. {cause}", field=field) from None
