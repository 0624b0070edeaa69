"""SaveState: a worker evaluates a prompt, and its state goes through the coordinator to the client."""

from collections.abc import Awaitable, Callable, Sequence

from kvrelay.errors import TransferInterruptedError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault, Reason
from kvrelay_coordinator.core.cluster.prompt import PromptKeys
from kvrelay_coordinator.core.lifecycle import validation
from kvrelay_coordinator.core.lifecycle.attempt import Abort
from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.placement.eligibility import check_servable
from kvrelay_coordinator.core.placement.tickets import Placement
from kvrelay_coordinator.fleet.fleet import Connection
from kvrelay_coordinator.observe.record import Record
from kvrelay_coordinator.requests.job import Job, Request, Services
from kvrelay_coordinator.requests.preparer import Prepared
from kvrelay_coordinator.requests.solo import SoloJob, from_client

Write = Callable[[pb.StateRecord], Awaitable[None]]


class Save(Request):
    """Writes a header, the state's frames and its manifest."""

    def __init__(self, services: Services, record: Record, request: pb.SaveStateRequest, write: Write) -> None:
        super().__init__(services, record, request.model)
        self._request, self._write = pb.GenerateRequest(prompts=[request.prompt], cache_salt=request.cache_salt), write
        validation.check_request(self._request)

    async def make_jobs(self) -> Sequence[Job]:
        binding, (prompt,) = await self.bind(self.model), self._request.prompts
        asked = wpb.PrepareRequest(prompt=prompt, context_tokens=binding.context_tokens)
        prepared = await self.services.preparer.prepare(binding, asked)
        keys = PromptKeys(prepared.response.tokens, self._request.cache_salt)
        validation.token_budget(self._request, prompt, keys.n_tokens, binding.context_tokens)
        demand = Demand(
            binding,
            keys,
            projector=prepared.projector,
            may_hand_off=False,
            priority=self.priority,
            caller=self.record.caller,
        )
        check_servable(demand, self.services.fleet.views)
        return [_Saving(self, demand, prepared, self._write)]


class _Saving(SoloJob):
    def __init__(self, owner: Request, demand: Demand, prepared: Prepared, write: Write) -> None:
        super().__init__(owner, 0, demand)
        self._prepared, self._write, self._has_written = prepared, write, False

    async def run_on(self, worker: Connection, placement: Placement) -> None:
        work = self.work(placement)
        work.last_turn_tokens = self._prepared.response.last_turn_tokens
        work.images.extend(self._prepared.images)
        model, parts = self.demand.binding.model, worker.view.report.status.fingerprint
        header = pb.StateHeader(model=model, fingerprint=parts, cache_salt=work.cache_salt, tokens=work.prompt)
        call = worker.stub.Prefill(wpb.PrefillRequest(work=work))
        try:
            async for event in call:
                if event.HasField("fault"):
                    raise Fault.from_proto(event.fault)
                if event.HasField("frame"):
                    if not self._has_written:
                        self._has_written = True
                        await from_client(self._write(pb.StateRecord(header=header)))
                    await from_client(self._write(pb.StateRecord(frame=event.frame.SerializeToString())))
                elif event.HasField("manifest"):
                    await from_client(self._write(pb.StateRecord(manifest=event.manifest.SerializeToString())))
                    return
            raise Fault(Reason.DECODE_LOST, "the stream ended early")
        finally:
            call.cancel()

    async def before_retry(self, abort: Abort) -> None:
        if self._has_written:  # only the client can start its file again
            raise TransferInterruptedError(f"the worker stopped: {abort.fault}")
