"""The public gRPC service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import grpc

from kvrelay._credentials import Headers
from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.network import typed_errors
from kvrelay_common.security import Gate, Security
from kvrelay_coordinator.api import defaults
from kvrelay_coordinator.observe.key_metrics import KeyMetrics, Refusal
from kvrelay_coordinator.observe.record import REQUEST_ID_HEADER, Record
from kvrelay_coordinator.requests.relay import Relay
from kvrelay_coordinator.requests.waiting import reporting_loads

Context = grpc.aio.ServicerContext[Any, Any]

_FOR_CLIENTS = ("/kvrelay.v1.InferenceService/", "/kvrelay.v1.RequestService/", "/grpc.reflection.")
# Loaded state goes into the cache, and so into other clients' answers.
_LOAD_STATE = "/kvrelay.v1.InferenceService/LoadState"


def gate(security: Security, metrics: KeyMetrics) -> Gate:
    """Lets a client's calls through with an API key, and all others with the cluster's credential."""

    def admit(method: str, headers: Headers) -> None:
        try:
            if method.startswith(_FOR_CLIENTS) and method != _LOAD_STATE:
                security.admit_client(headers)
            else:
                security.admit_operator(headers)
        except KvrelayError as error:
            metrics.refused(security.identify(headers, "").key, Refusal(error.code))
            raise

    return Gate(admit)


def _headers(context: Context) -> Any:
    return context.invocation_metadata() or ()


def on_behalf(relay: Relay, context: Context) -> Relay:
    """The relay for whoever makes a call."""
    # A peer is "ipv4:host:port" or "ipv6:%5Bhost%5D:port".
    host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    # Only --operator-grpc asks for a certificate.
    certified = "x509_pem_cert" in context.auth_context()
    return relay.serving(relay.config.security.identify(_headers(context), host, certified=certified))


class InferenceService:
    """Passes each call on to the relay."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def _for(self, context: Context) -> Relay:
        return on_behalf(self._relay, context)

    @asynccontextmanager
    async def _recorded(self, context: Context) -> AsyncIterator[tuple[Relay, Record]]:
        relay = self._for(context)
        with relay.watch("grpc", _headers(context), context.time_remaining()) as record:
            if record.client_request_id:
                await context.send_initial_metadata([(REQUEST_ID_HEADER, record.client_request_id)])
            yield relay, record

    @typed_errors
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        defaults.fill_in(request, self._relay.config)

        async def report(progress: pb.Progress) -> None:
            await context.write(pb.GenerateResponse(progress=progress))

        with reporting_loads(report if request.progress else None):
            async with self._recorded(context) as (relay, record), relay.generate(request, record) as generation:
                await context.write(pb.GenerateResponse(started=generation.started))
                async for event in generation:
                    await context.write(event)

    @typed_errors
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._recorded(context) as (relay, record):
            return await relay.embed(request, record)

    @typed_errors
    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with self._recorded(context) as (relay, record):
            return await relay.rerank(request, record)

    @typed_errors
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        return await self._for(context).tokenize(request)

    @typed_errors
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        return await self._for(context).detokenize(request)

    @typed_errors
    async def SaveState(self, request: pb.SaveStateRequest, context: Context) -> None:
        async with self._recorded(context) as (relay, record):
            await relay.save_state(request, lambda part: context.write(pb.SaveStateResponse(record=part)), record)

    @typed_errors
    async def LoadState(self, requests: AsyncIterator[pb.LoadStateRequest], context: Context) -> pb.LoadStateResponse:
        async with self._recorded(context) as (relay, record):
            return await relay.load_state((request.record async for request in requests), record)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=self._for(context).models())

    @typed_errors
    async def DescribeModel(self, request: pb.DescribeModelRequest, context: Context) -> pb.DescribeModelResponse:
        return await self._for(context).describe_model(request)

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return self._for(context).status()
