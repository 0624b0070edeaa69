"""The public gRPC service."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import grpc

from kvrelay._credentials import Headers
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.network import typed_errors
from kvrelay_common.security import Gate, Security
from kvrelay_coordinator.api import defaults
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.relay import Relay

Context = grpc.aio.ServicerContext[Any, Any]

_FOR_CLIENTS = ("/kvrelay.v1.InferenceService/", "/grpc.reflection.")
# Loaded state goes into the cache, and so into other clients' answers.
_LOAD_STATE = "/kvrelay.v1.InferenceService/LoadState"


def gate(security: Security) -> Gate:
    """Lets a client's calls through with an API key, and all others with the cluster's credential."""

    def admit(method: str, headers: Headers) -> None:
        if method.startswith(_FOR_CLIENTS) and method != _LOAD_STATE:
            security.admit_client(headers)
        else:
            security.admit_operator(headers)

    return Gate(admit)


class InferenceService:
    """Passes each call on to the relay."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    @contextmanager
    def _recorded(self, context: Context) -> Iterator[Record]:
        headers: Any = context.invocation_metadata() or ()
        with self._relay.observer.watch("grpc", headers, deadline_s=context.time_remaining()) as record:
            # A peer is "ipv4:host:port" or "ipv6:%5Bhost%5D:port".
            host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
            record.caller = self._relay.config.security.caller(headers, host)
            yield record

    @typed_errors
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        defaults.fill_in(request, self._relay.config)
        with self._recorded(context) as record:
            async with self._relay.generate(request, record) as generation:
                await context.write(pb.GenerateResponse(started=generation.started))
                async for event in generation:
                    await context.write(event)

    @typed_errors
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with self._recorded(context) as record:
            return await self._relay.embed(request, record)

    @typed_errors
    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        with self._recorded(context) as record:
            return await self._relay.rerank(request, record)

    @typed_errors
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        return await self._relay.tokenize(request)

    @typed_errors
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        return await self._relay.detokenize(request)

    @typed_errors
    async def SaveState(self, request: pb.SaveStateRequest, context: Context) -> None:
        with self._recorded(context) as record:
            await self._relay.save_state(request, lambda part: context.write(pb.SaveStateResponse(record=part)), record)

    @typed_errors
    async def LoadState(self, requests: AsyncIterator[pb.LoadStateRequest], context: Context) -> pb.LoadStateResponse:
        with self._recorded(context) as record:
            return await self._relay.load_state((request.record async for request in requests), record)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._relay.models())

    @typed_errors
    async def DescribeModel(self, request: pb.DescribeModelRequest, context: Context) -> pb.DescribeModelResponse:
        return await self._relay.describe_model(request)

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return self._relay.status()
