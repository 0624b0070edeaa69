"""Embed and Rerank: a vector or a score for each input. The inputs are cut into runs, and each run is a job."""

import asyncio
import itertools
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.errors import InvalidRequestError, RequestTooLargeError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.cluster.catalog import Binding, Task
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.connection import Connection
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.job import Job, Request, Services
from kvrelay_coordinator.requests.solo import SoloJob

Vector = NDArray[np.float32]

MAX_INPUTS = 16384
MAX_TOKENS = 1 << 24
MAX_VALUES = 1 << 26
# What one PrepareInputs call carries.
_PREPARE_BYTES = 1 << 16
# With two calls open, a worker has the next batch while the last one's vectors travel. Few jobs leave the queue and the
# slots to other requests.
_JOBS_PER_WORKER, _MAX_JOBS = 2, 64
# Fewer tokens are not worth a call of their own.
_MIN_JOB_TOKENS = 256
# What `normalize: 0` scales the largest magnitude to, as llama-server does.
_INT16_PEAK = 32760


def runs_of(sizes: Iterable[int], most: int, start: int = 0) -> list[range]:
    """Cuts items into runs of indexes, in order, whose sizes add up to at most `most`. A larger item is alone."""
    runs: list[range] = []
    total = 0
    for index, size in enumerate(sizes, start):
        if runs and total + size <= most:
            runs[-1], total = range(runs[-1].start, index + 1), total + size
        else:
            runs.append(range(index, index + 1))
            total = size
    return runs


def shares_of(sizes: Sequence[int], count: int) -> list[range]:
    """Cuts items into at most `count` runs of indexes, in order, of about equal size."""
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    ends = np.searchsorted(middles, np.linspace(0, sum(sizes), count + 1)).tolist()
    return [range(start, end) for start, end in itertools.pairwise(ends) if start < end]


def normalized(vector: Vector, norm: int) -> Vector:
    """Divided by its p-norm for p = `norm`. With -1 it stays as it is, and 0 stands for the largest magnitude."""
    peak = float(np.abs(vector).max())
    if norm < 0 or not peak:
        return vector
    scaled = vector.astype(np.float64) / peak  # so that no power overflows
    return (scaled / np.linalg.norm(scaled, norm) if norm else scaled * _INT16_PEAK).astype(np.float32)


class _Pool(Request):
    """What the two kinds share. Once it is complete, its `response` is filled."""

    # The request's field that has the inputs.
    field: str

    def __init__(
        self, services: Services, record: Record, model: str, inputs: Sequence[pb.Prompt], query: str | None = None
    ) -> None:
        if not 0 < len(inputs) <= MAX_INPUTS:
            message = f"{self.field} must have 1 to {MAX_INPUTS} entries"
            raise InvalidRequestError(message, field=self.field)
        super().__init__(services, record, model)
        self._inputs, self._query = inputs, query

    @property
    def may_rebind(self) -> bool:
        return True

    @abstractmethod
    def begin(self, binding: Binding, lengths: Sequence[int]) -> None:
        """Makes room in the response for inputs of so many tokens, or refuses them."""

    @abstractmethod
    def take(self, index: int, vector: Vector) -> None:
        """Puts what a worker gave for one input into the response."""

    async def make_jobs(self) -> Sequence[Job]:
        binding = await self.bind(self.model)
        n_workers = max(sum(view.ready and binding.covers(view) for view in self.services.fleet.views), 1)
        inputs = await self._tokenize(binding, n_workers)
        lengths = [len(tokens.ids) for tokens in inputs]
        self.begin(binding, lengths)
        n_jobs = min(_JOBS_PER_WORKER * n_workers, _MAX_JOBS, math.ceil(sum(lengths) / binding.pool_call_tokens))
        n_jobs = max(n_jobs, min(n_workers, _MAX_JOBS, sum(lengths) // _MIN_JOB_TOKENS))
        return [_Pooling(self, index, binding, inputs, share) for index, share in enumerate(shares_of(lengths, n_jobs))]

    async def _tokenize(self, binding: Binding, n_workers: int) -> list[pb.TokenIds]:
        """Asks as many workers at a time as there are. Of several bad inputs, the error names the first."""
        preparer, query_bytes = self.services.preparer, len((self._query or "").encode())
        runs = runs_of((query_bytes + given.ByteSize() for given in self._inputs), _PREPARE_BYTES)
        inputs: list[pb.TokenIds] = []
        n_tokens = 0
        for first in range(0, len(runs), n_workers):
            calls = (
                preparer.inputs(binding, self._inputs[run.start : run.stop], self._query, run.start)
                for run in runs[first : first + n_workers]
            )
            for answer in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(answer, BaseException):
                    raise answer
                inputs += answer
                n_tokens += sum(len(tokens.ids) for tokens in answer)
            if n_tokens > MAX_TOKENS:
                message = f"the {self.field} have more than {MAX_TOKENS} tokens in all: split the request"
                raise RequestTooLargeError(message, field=self.field)
        return inputs


class Embed(_Pool):
    """Gives a vector for each input, or for each token if the model does no pooling."""

    task, field = Task.EMBED, "inputs"

    def __init__(self, services: Services, record: Record, request: pb.EmbedRequest) -> None:
        for index, given in enumerate(request.inputs):
            if given.WhichOneof("kind") not in ("text", "tokens", "mixed"):
                raise InvalidRequestError(f"input {index} must be text or token ids", field=f"inputs[{index}]")
        if request.normalize < -1:
            raise InvalidRequestError(f"normalize must be -1 or more, not {request.normalize}", field="normalize")
        super().__init__(services, record, request.model, request.inputs)
        self.priority, self.response = request.priority, pb.EmbedResponse()
        self._dimensions = request.dimensions if request.HasField("dimensions") else None
        self._norm = request.normalize if request.HasField("normalize") else 2
        self._width = 0

    def begin(self, binding: Binding, lengths: Sequence[int]) -> None:
        if self._dimensions is not None and not 0 < self._dimensions <= binding.dimensions:
            message = f"dimensions must be from 1 to {binding.dimensions}, not {self._dimensions}"
            raise InvalidRequestError(message, field="dimensions")
        response, self._width = self.response, binding.dimensions
        response.Clear()
        response.model, response.dimensions = binding.model, self._dimensions or binding.dimensions
        if binding.pooling == "none":
            self._norm = -1
        n_values = response.dimensions * (sum(lengths) if binding.pooling == "none" else len(lengths))
        if n_values > MAX_VALUES:
            message = f"the vectors would have {n_values} values, above the limit of {MAX_VALUES}: split the request"
            raise RequestTooLargeError(message, field=self.field)
        for n_tokens in lengths:
            response.embeddings.add(n_tokens=n_tokens)

    def take(self, index: int, vector: Vector) -> None:
        kept = vector.reshape(-1, self._width)[:, : self.response.dimensions].ravel()
        self.response.embeddings[index].values.extend(normalized(kept, self._norm).tolist())


class Rerank(_Pool):
    """Gives a score for each pair of the query and a document."""

    task, field = Task.RERANK, "documents"

    def __init__(self, services: Services, record: Record, request: pb.RerankRequest) -> None:
        # One more than the limit is enough to be refused.
        documents = [pb.Prompt(text=text) for text in request.documents[: MAX_INPUTS + 1]]
        super().__init__(services, record, request.model, documents, request.query)
        self.priority, self.response = request.priority, pb.RerankResponse()

    def begin(self, binding: Binding, lengths: Sequence[int]) -> None:
        self.response.model, self.response.n_tokens = binding.model, sum(lengths)
        self.response.scores[:] = [0.0] * len(lengths)

    def take(self, index: int, vector: Vector) -> None:
        self.response.scores[index] = float(vector[0])


class _Pooling(SoloJob):
    """One share of the inputs, in one Pool call after another. Another attempt starts at the call that failed."""

    def __init__(self, owner: _Pool, index: int, binding: Binding, inputs: list[pb.TokenIds], share: range) -> None:
        ours = inputs[share.start : share.stop]
        joined = PromptKeys(np.concatenate([np.array(tokens.ids, np.int32) for tokens in ours]), "")
        caller, priority = owner.record.caller, owner.priority
        demand = Demand(binding, joined, max_tokens=0, may_hand_off=False, pools=True, priority=priority, caller=caller)
        super().__init__(owner, index, demand)
        self._take, self._inputs = owner.take, inputs
        self._calls = deque(runs_of((len(tokens.ids) for tokens in ours), binding.pool_call_tokens, share.start))
        self._n_done = 0

    @property
    def accepted_tokens(self) -> int:
        return self._n_done

    async def run_on(self, worker: Connection, placement: Placement) -> None:
        request = wpb.PoolRequest(
            request_id=self.request_id,
            coordinator_id=self.services.fleet.coordinator_id,
            weights=self.demand.binding.weights,
        )
        while self._calls:
            run = self._calls[0]
            del request.inputs[:]
            request.inputs.extend(self._inputs[run.start : run.stop])
            response = await worker.stub.Pool(request)
            if response.HasField("fault"):
                raise Fault.from_proto(response.fault)
            if len(response.vectors) != len(run):
                raise Fault(Reason.ENGINE_FAILED, f"it gave {len(response.vectors)} vectors for {len(run)} inputs")
            for index, vector in zip(run, response.vectors, strict=True):
                self._take(index, np.frombuffer(vector, "<f4"))
            self._n_done += sum(len(tokens.ids) for tokens in request.inputs)
            self._calls.popleft()
