"""The cluster as a key with a list of models sees it: as if it had no others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from kvrelay.errors import InvalidRequestError, ModelNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.keys import Key
from kvrelay_coordinator.core.cluster.catalog import Catalog, names_of
from kvrelay_coordinator.core.cluster.workers import WorkerView


def following_aliases(key: Key, catalog: Catalog) -> Key:
    """The key, with the hosts' models that it lists by an alias. A worker's aliases are in its model's name already."""
    if key.models is None:
        return key
    found = {model for name in key.models for model in catalog.named(name) if not may_use(key, model)}
    return replace(key, models=key.models | found)


def may_use(key: Key, model: str) -> bool:
    """Whether the key lists any name of a model, which is given by the cluster's name for it."""
    return key.lists(names_of(model))


def own_models(key: Key, models: Iterable[pb.Model]) -> list[pb.Model]:
    return [model for model in models if may_use(key, model.name)]


def no_such_model(key: Key, name: str) -> ModelNotFoundError:
    """The same words whether or not the cluster has the model."""
    listed = ", ".join(sorted(key.models or ()))
    return ModelNotFoundError(
        f"there is no model {name[:200]!r} for key {key.name}, which may use {listed}", field="model"
    )


def own_name(key: Key, name: str, catalog: Catalog) -> str | None:
    """In place of a client's name for a model, one that can mean only models of its key. None: too early to say.

    Nothing is guessed from a name, or the answers would tell which other models exist. Raises as Catalog.bind does.
    """
    key = following_aliases(key, catalog)
    if key.models is None:
        return name
    # Every request that waits asks again at each report, so the other models must cost next to nothing.
    own = catalog.models(partial(may_use, key))
    if named := [model for model in own if name in (model.name, *model.aliases)]:
        # Another team's model may have the same alias.
        return name if name in key.models else max(named, key=lambda model: model.workers).name
    try:
        meant = catalog.describe(name)
    except (InvalidRequestError, ModelNotFoundError):
        pass
    else:
        if meant is None:
            return None
        if not name and may_use(key, meant.name):
            return meant.name
    if name:
        raise no_such_model(key, name)
    if len(own) == 1:
        return own[0].name
    raise InvalidRequestError(f"name a model: key {key.name} may use {', '.join(sorted(key.models))}", field="model")


def own_workers(key: Key, workers: Sequence[WorkerView]) -> Sequence[WorkerView]:
    return [worker for worker in workers if may_use(key, worker.model)]


def _own_host(key: Key, host: pb.HostStatus) -> pb.HostStatus:
    held = [model for model in host.models if may_use(key, model.name)]
    kept = ("id", "address", "state", "models_max", "detail")
    return pb.HostStatus(models=held, **{name: getattr(host, name) for name in kept})


def own_status(key: Key, status: pb.GetStatusResponse) -> pb.GetStatusResponse:
    """The status without other models and their workers. Its totals stay those of the whole coordinator."""
    if key.models is None:
        return status
    workers = [worker for worker in status.workers if may_use(key, worker.model)]
    ids = {worker.id for worker in workers}
    totals = ("queued", "running", "requests", "handoffs", "fallbacks", "moves")
    models = own_models(key, status.models)
    offering = {host for model in models for host in model.hosts}
    return pb.GetStatusResponse(
        workers=workers,
        models=models,
        hosts=[_own_host(key, host) for host in status.hosts if host.id in offering],
        mismatches=[one for one in status.mismatches if {one.prefill_worker, one.decode_worker} <= ids],
        links=[link for link in status.links if link.receiver in ids and link.sender in (*ids, "coordinator")],
        **{name: getattr(status, name) for name in totals},
    )
