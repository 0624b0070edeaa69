"""The asyncio client. It mirrors the blocking one, whose docstrings hold here too."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, Self, Unpack

import grpc

from kvrelay import _requests, _responses, state_file, types
from kvrelay._chat import ChatOptions
from kvrelay._credentials import CredentialOptions
from kvrelay._requests import GenerateOptions, Prompt, Prompts
from kvrelay._session import DEFAULT_ADDRESS, Coordinators, Record, Redial, Switch
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import models_pb2 as mpb
from kvrelay.v1 import operator_pb2 as opb


async def _deltas(record: Record, redial: Redial, switch: Switch) -> AsyncGenerator[types.Delta, None]:
    while not switch.cancelled.is_set():
        call = switch.call = redial.stub.Generate(record.request(), timeout=redial.timeout_s)
        try:
            async for event in call:
                if delta := record.take(event, redial):
                    yield delta
            record.completion()
            return
        except grpc.RpcError as error:
            if record.is_complete:
                return
            await asyncio.sleep(redial.failed(error))
        except asyncio.CancelledError:
            # grpc.aio reports a cancelled call as if the reading task had been cancelled.
            task = asyncio.current_task()
            if not switch.cancelled.is_set() or (task and task.cancelling()):
                raise
        finally:
            call.cancel()


class AsyncStream(AsyncIterator[types.Delta]):
    """The deltas of one request, which is sent at the first read."""

    def __init__(self, record: Record, redial: Redial) -> None:
        self._record, self._switch = record, Switch()
        self._deltas = _deltas(record, redial, self._switch)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def __anext__(self) -> types.Delta:
        return await anext(self._deltas)

    @property
    def started(self) -> types.Started | None:
        return self._record.started

    def cancel(self) -> None:
        self._switch.cancel()

    async def result(self) -> types.Completion:
        async for _ in self:
            pass
        return self._record.completion(cancelled=self._switch.cancelled.is_set())


class AsyncClient:
    """Calls a cluster from asyncio. Make it on the event loop that will use it."""

    def __init__(
        self,
        address: str | Sequence[str] | grpc.aio.Channel = DEFAULT_ADDRESS,
        *,
        connect_timeout: float = 1.0,
        resume_timeout: float = 15.0,
        **credentials: Unpack[CredentialOptions],
    ) -> None:
        self._coordinators = Coordinators(grpc.aio, address, connect_timeout, resume_timeout, credentials)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._coordinators.owned:
            await channel.close()

    def stream(
        self,
        prompt: Prompts | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[types.Progress], None] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream:
        record = Record(_requests.generate(prompt, options), on_progress)
        return AsyncStream(record, Redial(self._coordinators, timeout))

    async def generate(
        self,
        prompt: Prompts | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[types.Progress], None] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> types.Completion:
        async with self.stream(prompt, timeout=timeout, on_progress=on_progress, **options) as stream:
            return await stream.result()

    async def tokenize(
        self,
        text: str | None = None,
        *,
        model: str | None = None,
        add_special: bool = True,
        parse_special: bool = True,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = _requests.tokenize(text, model, add_special, parse_special, options)
        return list((await self._ask("Tokenize", request, timeout)).tokens)

    async def detokenize(self, tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None) -> str:
        return str((await self._ask("Detokenize", _requests.detokenize(tokens, model), timeout)).text)

    async def apply_template(
        self, *, model: str | None = None, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> str:
        return str((await self._ask("Tokenize", _requests.render(model, options), timeout)).text)

    async def embed(
        self,
        inputs: Prompts,
        *,
        model: str | None = None,
        dimensions: int | None = None,
        normalize: int | None = None,
        priority: int | None = None,
        timeout: float | None = None,
    ) -> types.Embeddings:
        request = _requests.embed(inputs, model=model, dimensions=dimensions, normalize=normalize, priority=priority)
        return _responses.embeddings(await self._ask("Embed", request, timeout))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        priority: int | None = None,
        timeout: float | None = None,
    ) -> types.Ranking:
        request = _requests.rerank(documents, query=query, model=model, priority=priority)
        return _responses.convert(types.Ranking, (await self._ask("Rerank", request, timeout)))

    async def describe_model(self, model: str | None = None, *, timeout: float | None = None) -> types.ModelDescription:
        return _responses.description(await self._ask("DescribeModel", _requests.describe_model(model), timeout))

    async def models(self, *, timeout: float | None = None) -> list[types.Model]:
        response = await self._ask("ListModels", pb.ListModelsRequest(), timeout)
        return [_responses.convert(types.Model, model) for model in response.models]

    async def status(self, *, timeout: float | None = None) -> types.Status:
        return _responses.convert(types.Status, await self._ask("GetStatus", pb.GetStatusRequest(), timeout))

    async def save_state(
        self,
        path: state_file.StatePath,
        prompt: Prompt | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> types.StateInfo:
        request = _requests.save_state(prompt, model, cache_salt, options)

        async def save(redial: Redial) -> None:
            call = redial.stub.SaveState(request, timeout=redial.timeout_s)
            try:
                with state_file.writing(path) as write:
                    async for response in call:
                        write(response.record)
            finally:
                call.cancel()

        await self._call(save, timeout)
        return await asyncio.to_thread(state_file.inspect_state, path)

    async def load_state(self, path: state_file.StatePath, *, timeout: float | None = None) -> types.LoadedState:
        # gRPC would hide an error raised while it reads the requests.
        await asyncio.to_thread(state_file.inspect_state, path)

        def load(redial: Redial) -> Any:
            requests = (pb.LoadStateRequest(record=record) for record in state_file.records(path))
            return redial.stub.LoadState(requests, timeout=redial.timeout_s)

        return _responses.convert(types.LoadedState, await self._call(load, timeout))

    async def load_model(self, model: str, *, host: str = "", timeout: float | None = None) -> types.Loading:
        response = await self._ask("Load", mpb.LoadRequest(model=model, host=host), timeout)
        return _responses.convert(types.Loading, response)

    async def unload_model(self, model: str, *, host: str = "", timeout: float | None = None) -> types.Unloading:
        response = await self._ask("Unload", mpb.UnloadRequest(model=model, host=host), timeout)
        return _responses.convert(types.Unloading, response)

    async def drain(self, worker: str, *, grace: float = 0.0, timeout: float | None = None) -> int:
        return int((await self._ask("Drain", opb.DrainRequest(worker=worker, grace_s=grace), timeout)).moved)

    async def undrain(self, worker: str, *, timeout: float | None = None) -> None:
        await self._ask("Undrain", opb.UndrainRequest(worker=worker), timeout)

    async def requests(self, *, timeout: float | None = None) -> list[types.RequestInfo]:
        response = await self._ask("ListRequests", opb.ListRequestsRequest(), timeout)
        return [_responses.convert(types.RequestInfo, request) for request in response.requests]

    async def cancel_request(self, request_id: str, *, timeout: float | None = None) -> list[types.RequestInfo]:
        response = await self._ask("CancelRequest", opb.CancelRequestRequest(id=request_id), timeout)
        return [_responses.convert(types.RequestInfo, request) for request in response.requests]

    async def _ask(self, method: str, request: object, timeout: float | None) -> Any:
        return await self._call(lambda redial: getattr(redial.stub, method)(request, timeout=redial.timeout_s), timeout)

    async def _call(self, attempt: Callable[[Redial], Any], timeout: float | None) -> Any:
        redial = Redial(self._coordinators, timeout)
        while True:
            try:
                response = await attempt(redial)
            except grpc.RpcError as error:
                await asyncio.sleep(redial.failed(error))
            else:
                redial.connected()
                return response
