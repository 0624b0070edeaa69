"""The blocking client. One client may serve many threads."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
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


def _deltas(record: Record, redial: Redial, switch: Switch) -> Generator[types.Delta, None, None]:
    while not switch.cancelled.is_set():
        call = switch.call = redial.stub.Generate(record.request(), timeout=redial.timeout_s)
        try:
            if switch.cancelled.is_set():
                return
            for event in call:
                if delta := record.take(event, redial):
                    yield delta
            record.completion()
            return
        except grpc.RpcError as error:
            if switch.cancelled.is_set() or record.is_complete:
                return
            switch.cancelled.wait(redial.failed(error))
        finally:
            call.cancel()


class Stream(Iterator[types.Delta]):
    """The deltas of one request, which is sent at the first read. If its coordinator dies, another takes over."""

    def __init__(self, record: Record, redial: Redial) -> None:
        self._record, self._switch = record, Switch()
        # Not a method, so that a stream that is dropped has no cycle and ends its call at once.
        self._deltas = _deltas(record, redial, self._switch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __next__(self) -> types.Delta:
        return next(self._deltas)

    @property
    def started(self) -> types.Started | None:
        return self._record.started

    def cancel(self) -> None:
        """Ends the iteration and frees the workers. Any thread may call it."""
        self._switch.cancel()

    def result(self) -> types.Completion:
        """Reads to the end, and returns the whole answer, with what was already read."""
        for _ in self:
            pass
        return self._record.completion(cancelled=self._switch.cancelled.is_set())


class Client:
    """Calls a cluster. `address` is one coordinator's host:port, several, or a gRPC channel of your own.

    While none answers, a call tries again for `connect_timeout` seconds, and a broken stream for `resume_timeout`.
    """

    def __init__(
        self,
        address: str | Sequence[str] | grpc.Channel = DEFAULT_ADDRESS,
        *,
        connect_timeout: float = 1.0,
        resume_timeout: float = 15.0,
        **credentials: Unpack[CredentialOptions],
    ) -> None:
        self._coordinators = Coordinators(grpc, address, connect_timeout, resume_timeout, credentials)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._coordinators.owned:
            channel.close()

    def stream(
        self,
        prompt: Prompts | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[types.Progress], None] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """Streams an answer. `prompt` is raw text, token ids, an Infill, or a list of those; a chat is `messages`."""
        return Stream(Record(_requests.generate(prompt, options), on_progress), Redial(self._coordinators, timeout))

    def generate(
        self,
        prompt: Prompts | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[types.Progress], None] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> types.Completion:
        """As `stream`, but returns the whole answer."""
        with self.stream(prompt, timeout=timeout, on_progress=on_progress, **options) as stream:
            return stream.result()

    def tokenize(
        self,
        text: str | None = None,
        *,
        model: str | None = None,
        add_special: bool = True,
        parse_special: bool = True,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The tokens that `generate` would evaluate for a text or for `messages`."""
        request = _requests.tokenize(text, model, add_special, parse_special, options)
        return list(self._ask("Tokenize", request, timeout).tokens)

    def detokenize(self, tokens: Sequence[int], *, model: str | None = None, timeout: float | None = None) -> str:
        return str(self._ask("Detokenize", _requests.detokenize(tokens, model), timeout).text)

    def apply_template(
        self, *, model: str | None = None, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> str:
        """The text that the model's template makes of a chat."""
        return str((self._ask("Tokenize", _requests.render(model, options), timeout)).text)

    def embed(
        self,
        inputs: Prompts,
        *,
        model: str | None = None,
        dimensions: int | None = None,
        normalize: int | None = None,
        priority: int | None = None,
        timeout: float | None = None,
    ) -> types.Embeddings:
        """A vector for each input: text, token ids, or a list of either. `normalize=-1` leaves them unscaled."""
        request = _requests.embed(inputs, model=model, dimensions=dimensions, normalize=normalize, priority=priority)
        return _responses.embeddings(self._ask("Embed", request, timeout))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        priority: int | None = None,
        timeout: float | None = None,
    ) -> types.Ranking:
        """Scores how well each document answers the query."""
        request = _requests.rerank(documents, query=query, model=model, priority=priority)
        return _responses.convert(types.Ranking, (self._ask("Rerank", request, timeout)))

    def describe_model(self, model: str | None = None, *, timeout: float | None = None) -> types.ModelDescription:
        """The model's chat template and its default sampling options."""
        return _responses.description(self._ask("DescribeModel", _requests.describe_model(model), timeout))

    def models(self, *, timeout: float | None = None) -> list[types.Model]:
        response = self._ask("ListModels", pb.ListModelsRequest(), timeout)
        return [_responses.convert(types.Model, model) for model in response.models]

    def status(self, *, timeout: float | None = None) -> types.Status:
        return _responses.convert(types.Status, self._ask("GetStatus", pb.GetStatusRequest(), timeout))

    def save_state(
        self,
        path: state_file.StatePath,
        prompt: Prompt | None = None,
        *,
        model: str | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> types.StateInfo:
        """Evaluates the prompt, and writes its state to a file."""
        request = _requests.save_state(prompt, model, cache_salt, options)

        def save(redial: Redial) -> None:
            call = redial.stub.SaveState(request, timeout=redial.timeout_s)
            try:
                with state_file.writing(path) as write:
                    for response in call:
                        write(response.record)
            finally:
                call.cancel()

        self._call(save, timeout)
        return state_file.inspect_state(path)

    def load_state(self, path: state_file.StatePath, *, timeout: float | None = None) -> types.LoadedState:
        """Puts a file's state into the cache of one worker, from which the others can pull it."""
        state_file.inspect_state(path)  # gRPC would hide an error raised while it reads the requests

        def load(redial: Redial) -> Any:
            requests = (pb.LoadStateRequest(record=record) for record in state_file.records(path))
            return redial.stub.LoadState(requests, timeout=redial.timeout_s)

        return _responses.convert(types.LoadedState, self._call(load, timeout))

    def load_model(self, model: str, *, host: str = "", timeout: float | None = None) -> types.Loading:
        """Has a host load a model that it offers, and returns before it has. `models` tells how far it has got."""
        return _responses.convert(types.Loading, self._ask("Load", mpb.LoadRequest(model=model, host=host), timeout))

    def unload_model(self, model: str, *, host: str = "", timeout: float | None = None) -> types.Unloading:
        """Has the hosts unload a model once its streams have ended. A later request loads it again."""
        response = self._ask("Unload", mpb.UnloadRequest(model=model, host=host), timeout)
        return _responses.convert(types.Unloading, response)

    def drain(self, worker: str, *, grace: float = 0.0, timeout: float | None = None) -> int:
        """Empties a worker, given by its id or address, and returns how many running requests it handed back.

        They may run on there for `grace` seconds first. The worker then takes no work until `undrain`.
        """
        return int((self._ask("Drain", opb.DrainRequest(worker=worker, grace_s=grace), timeout)).moved)

    def undrain(self, worker: str, *, timeout: float | None = None) -> None:
        self._ask("Undrain", opb.UndrainRequest(worker=worker), timeout)

    def requests(self, *, timeout: float | None = None) -> list[types.RequestInfo]:
        """The requests that run or wait at one coordinator: all with the cluster token, and with a key its own."""
        response = self._ask("ListRequests", opb.ListRequestsRequest(), timeout)
        return [_responses.convert(types.RequestInfo, request) for request in response.requests]

    def cancel_request(self, request_id: str, *, timeout: float | None = None) -> list[types.RequestInfo]:
        """Cancels the requests that have this id or x-request-id at one coordinator, and returns them."""
        response = self._ask("CancelRequest", opb.CancelRequestRequest(id=request_id), timeout)
        return [_responses.convert(types.RequestInfo, request) for request in response.requests]

    def _ask(self, method: str, request: object, timeout: float | None) -> Any:
        return self._call(lambda redial: getattr(redial.stub, method)(request, timeout=redial.timeout_s), timeout)

    def _call(self, attempt: Callable[[Redial], Any], timeout: float | None) -> Any:
        redial = Redial(self._coordinators, timeout)
        while True:
            try:
                response = attempt(redial)
            except grpc.RpcError as error:
                time.sleep(redial.failed(error))
            else:
                redial.connected()
                return response
