"""Turns a request's prompt into what the workers evaluate."""

import asyncio

from kvrelay.errors import UnavailableError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.chats import image_parts
from kvrelay_worker.runtime import Runtime


def _prepare(runtime: Runtime, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
    if not request.projector:
        return runtime.prompter.prepare(request)
    if runtime.vision is None or runtime.vision.name != request.projector:
        raise UnavailableError("the worker now has another projector")
    images = [runtime.vision.tokens(part.image, field).tolist() for field, part in image_parts(request.prompt)]
    return runtime.prompter.prepare(request, images)


async def prepare(runtime: Runtime, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
    return await asyncio.to_thread(_prepare, runtime, request)
