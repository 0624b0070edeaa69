"""The models and the hosts, as ListModels and GetStatus show them."""

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.fleet.fleet import Fleet


def describe_models(fleet: Fleet) -> list[pb.Model]:
    """The catalog's models, each with the jobs that this coordinator has for it."""
    models = {model.name: model for model in fleet.catalog.models()}
    for use in fleet.supply.all_uses():
        if model := models.get(use.model):
            model.queued += use.is_waiting
            model.running += use.has_slot
    return list(models.values())


def describe_host(host: HostView) -> pb.HostStatus:
    return pb.HostStatus(
        id=host.id,
        address=host.address,
        state=host.state,
        models=[pb.HeldModel(name=name, state=state) for name in host.models for state in host.states_of(name)],
        models_max=host.report.models_max,
        detail=host.failure,
    )
