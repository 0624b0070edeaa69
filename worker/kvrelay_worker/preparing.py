"""Turns a request's prompt into what the workers evaluate."""

import asyncio

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.runtime import Runtime


async def prepare(runtime: Runtime, request: wpb.PrepareRequest) -> wpb.PrepareResponse:
    return await asyncio.to_thread(runtime.prompter.prepare, request)
