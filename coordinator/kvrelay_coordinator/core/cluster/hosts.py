"""What a coordinator believes of a host: the models that it offers, and the workers that it runs for them."""

from dataclasses import dataclass, field

from kvrelay.v1 import host_pb2 as hpb
from kvrelay_common.network import join_address, split_address


@dataclass(eq=False)
class HostView:
    """One host and its last report. The report outlives the host, so that requests know what to wait for."""

    address: str
    # Names its process.
    instance: str = ""
    state: str = "unreachable"
    # Why it is unreachable.
    failure: str = ""
    report: hpb.AttendResponse = field(default_factory=hpb.AttendResponse)
    # By name. It includes those whose files have gone while a worker still has them.
    models: dict[str, hpb.HostedModel] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.report.id or self.address

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def answers(self) -> bool:
        return self.state != "unreachable"

    @property
    def offers(self) -> list[hpb.HostedModel]:
        return [model for model in self.models.values() if not model.withdrawn]

    def offer(self, name: str) -> hpb.HostedModel | None:
        model = self.models.get(name)
        return None if model is None or model.withdrawn else model

    def states_of(self, name: str) -> list[str]:
        """What the host is doing with a model, in the words of the proto's HeldModel."""
        model = self.models.get(name)
        if model is None or not self.answers:
            return []
        states = [model.status] if model.status != "unloaded" else ["queued"] if model.queued else []
        return [*states, "unloading"] if any(worker.retiring for worker in model.workers) else states

    def update(self, report: hpb.AttendResponse) -> None:
        self.report, self.models = report, {model.name: model for model in report.models}
        self.state, self.failure = "draining" if report.draining else "ready", ""

    def lost(self, detail: str) -> None:
        self.state, self.failure = "unreachable", detail

    def address_of(self, worker: hpb.HostedWorker) -> str:
        return join_address(split_address(self.address)[0], worker.port)
