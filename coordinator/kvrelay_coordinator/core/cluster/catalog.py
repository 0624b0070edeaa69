"""The models that the fleet serves, and which of them a request means."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvrelay.errors import InvalidRequestError, KvrelayError, ModelNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_coordinator.core.cluster import listing
from kvrelay_coordinator.core.cluster.hosts import HostView
from kvrelay_coordinator.core.cluster.listing import names_of as names_of
from kvrelay_coordinator.core.cluster.workers import WorkerView, decoders_first


@dataclass(frozen=True)
class Binding:
    """The weights that serve every attempt of a request."""

    model: str
    weights: str
    context_tokens: int
    n_vocab: int
    # Of the workers with other weights that may evaluate its prompt.
    kins: frozenset[bytes] = frozenset()
    # How far a rotating window may run, or why it may not.
    rotation_tokens: int = 0
    no_rotation: str = ""
    # As in a worker's report, for a model that embeds or ranks.
    pooling: str = ""
    dimensions: int = 0
    pool_call_tokens: int = 0

    @property
    def system_fingerprint(self) -> str:
        """Names the weights and their adapters in answers, so that clients can tell when an alias has changed hands."""
        return "fp_" + hashlib.sha256(self.weights.encode()).hexdigest()[:12]

    def covers(self, worker: WorkerView) -> bool:
        """Whether the worker has these weights, and so may decode for the request."""
        return worker.weights == self.weights and worker.model == self.model

    def reaches(self, worker: WorkerView) -> bool:
        """Whether the worker may evaluate the request's prompt."""
        return self.covers(worker) or (worker.weights != self.weights and worker.report.kin in self.kins)


class Task(StrEnum):
    """What a model's workers do. The values complete a sentence that begins with the model's name."""

    GENERATE = "generates text"
    EMBED = "gives embeddings"
    RERANK = "ranks documents"

    @classmethod
    def of(cls, pooling: str) -> "Task":
        return {"": cls.GENERATE, "rank": cls.RERANK}.get(pooling, cls.EMBED)


def list_models(workers: Sequence[WorkerView]) -> list[pb.Model]:
    return Catalog(workers).models()


def _may_turn_out_to_serve(worker: WorkerView, name: str) -> bool:
    if worker.state == "loading" and not worker.model:
        # Without an alias, a model's name is a part of its path or repository.
        return name in (worker.report.alias or worker.report.status.source)
    return not worker.tried


class Catalog:
    """Decides which model a request's name means.

    Unless `strict`, a name that it does not know means the `default`, or the only model of a cluster without hosts. But
    the name of a model that it has served or offered never means another. An `expected` model may have no worker.
    """

    def __init__(
        self,
        workers: Sequence[WorkerView],
        hosts: Sequence[HostView] = (),
        *,
        strict: bool = False,
        default: str = "",
        expected: Sequence[str] = (),
    ) -> None:
        self._workers, self._hosts = workers, hosts
        self._strict, self._default, self._expected = strict, default, expected
        self._last_reports: dict[str, wpb.WatchResponse] = {}
        self._served: dict[str, None] = {}
        self._served_names: set[str] = set()

    @property
    def served(self) -> list[str]:
        """Every model that the cluster is known to have served. The list only grows."""
        return list(self._served)

    def remember(self, models: Iterable[str]) -> bool:
        """Adds to the served models, and returns whether any was new."""
        new = [model for model in models if model and model not in self._served]
        for model in new:
            self._served[model] = None
            self._served_names.update(names_of(model))
        return bool(new)

    def note(self, report: wpb.WatchResponse) -> None:
        """Keeps what a worker says of its model, to describe the model once it is unloaded."""
        if report.status.model:
            self._last_reports[report.status.model] = report

    def models(self, is_wanted: Callable[[str], bool] = bool) -> list[pb.Model]:
        """Every wanted model that is offered or expected, or that a worker has or had when it last answered."""
        names = {worker.model for worker in self._workers if worker.model} | self._on_demand()
        return [self._describe(model) for model in sorted(filter(is_wanted, names))]

    @property
    def takes_requests(self) -> bool:
        """Whether a worker is ready, or a request could bring one about."""
        has_host = any(host.ready and host.offers for host in self._hosts)
        return has_host or bool(self._expected) or any(worker.ready for worker in self._workers)

    def clashes(self, model: str) -> Iterator[str]:
        """A warning for each of a model's names under which workers have different architectures."""
        for name in names_of(model):
            examples = {w.report.architecture: w.id for w in self._workers if name in names_of(w.model)}
            if len(examples) > 1:
                found = ", ".join(f"{architecture} on {worker}" for architecture, worker in sorted(examples.items()))
                yield f"the name {name!r} stands for different architectures ({found}): give each its own --alias"

    def describe(self, name: str) -> pb.Model | None:
        """The model that answers to `name`, or None if it is too early to say. Raises as `bind` does."""
        return self._describe(self.label(name)) if self.meant(name) else None

    def bind(self, name: str, weights: str = "", task: Task | None = None) -> Binding | None:
        """Chooses the weights for a request, or returns None if no worker is ready for it now.

        `weights` is given where a stream is resumed or a worker is named. Raises ModelNotFoundError, or
        InvalidRequestError if the request has to name a model and does not.
        """
        models = {name} if weights else self.meant(name)
        named = [w for w in self._workers if w.model in models and weights in ("", w.weights)]
        # One file may be served under one name both to generate and to embed.
        named = [w for w in named if Task.of(w.report.pooling) is task] or named
        ready = [worker for worker in named if (worker.ready if weights else worker.is_open)]
        if not ready:
            return None
        chosen = min(decoders_first(ready), key=lambda worker: worker.slots_taken / worker.report.status.slots)
        same = [w for w in named if (w.model, w.weights) == (chosen.model, chosen.weights)]
        # Any of them may come to serve the request.
        least = min((worker.report for worker in decoders_first(same)), key=lambda report: report.rotation_tokens)
        return Binding(
            model=chosen.model,
            weights=chosen.weights,
            context_tokens=max(worker.context_tokens for worker in decoders_first(same)),
            n_vocab=chosen.report.n_vocab,
            kins=frozenset(kin for worker in same for kin in worker.report.accepts_kin),
            rotation_tokens=least.rotation_tokens,
            no_rotation=least.no_rotation,
            pooling=chosen.report.pooling,
            dimensions=chosen.report.dimensions,
            pool_call_tokens=chosen.report.pool_call_tokens,
        )

    def is_replaced(self, binding: Binding) -> bool:
        """Whether a new request for the model would get other weights than these."""
        serving = [w for w in self._workers if w.model == binding.model and w.is_open]
        if any(map(binding.covers, serving)):
            return False
        return any(Task.of(worker.report.pooling) is Task.of(binding.pooling) for worker in serving)

    def named(self, name: str) -> set[str]:
        """The models that have this name or alias. An offered model's own name comes before another's alias."""
        offers = [offer for host in self._hosts for offer in host.offers]
        hosted = {offer.name for offer in offers if offer.name == name}
        hosted = hosted or {offer.name for offer in offers if name in offer.aliases}
        served = {model for model in {worker.model for worker in self._workers} if name in names_of(model)}
        return hosted | served or {model for model in self._expected if name in names_of(model)}

    def meant(self, name: str) -> set[str]:
        """The models that answer to a name. Empty means wait: it may be one whose worker is still on its way."""
        if named := self.named(name):
            return named
        known = [worker for worker in self._workers if worker.model]
        offered = {worker.model for worker in decoders_first(known)} | self._on_demand()
        if not (offered or self._hosts) or (name and any(_may_turn_out_to_serve(w, name) for w in self._workers)):
            return set()
        # A member that has not said what it has may be the one.
        has_silent_member = len(known) < len(self._workers)
        serves = f"this cluster serves {', '.join(sorted(offered)) or 'none'}"
        if name and (name in self._served_names or name == self._default):
            if has_silent_member:
                return set()
            if name not in self._served_names:
                raise ModelNotFoundError(f"there is no model {name!r}, the --default-model: {serves}", field="model")
            raise ModelNotFoundError(f"no worker has the model {name[:200]!r} any more: {serves}", field="model")
        if self._default and not (name and self._strict):
            return set() if name and self._hosts and has_silent_member else self.meant(self._default)
        # Even a strict cluster needs no name for the only model that it has ever had.
        no_guess = not name and all(map(self.named, self._served))
        if len(offered) == 1 and (no_guess or not (self._strict or self._hosts)):
            return offered
        if name:
            raise ModelNotFoundError(f"there is no model {name[:200]!r}: {serves}", field="model")
        raise InvalidRequestError(f"name a model: {serves}", field="model")

    def label(self, name: str) -> str:
        """The cluster's name for the model that a client's name means, or empty. It is never a client's own text."""
        try:
            models = self.meant(name)
        except KvrelayError:
            return ""
        if not models:
            return name if name in self._served else ""
        return name if name in models else min(models & self._on_demand() or models)

    def _on_demand(self) -> set[str]:
        """The models that need no worker to be known: those that hosts offer, and those that are expected."""
        names = {name for worker in self._workers for name in names_of(worker.model)}
        offered = {offer.name for host in self._hosts for offer in host.offers}
        return offered | {model for model in self._expected if model not in names}

    def _describe(self, model: str) -> pb.Model:
        return listing.describe(model, self._workers, self._hosts, self._last_reports.get(model))


def named_workers(request: pb.GenerateRequest, workers: Sequence[WorkerView]) -> WorkerView | None:
    """Checks the workers that a request names, and returns its decode worker. None means that it is too early."""
    if not request.decode_worker:
        raise InvalidRequestError("prefill_worker needs a decode_worker", field="prefill_worker")
    found = []
    for field in ("decode_worker", "prefill_worker"):
        name = getattr(request, field) or request.decode_worker
        found.append(next((worker for worker in workers if worker.id == name), None))
        if found[-1] is None and all(worker.tried for worker in workers):
            raise InvalidRequestError(f"there is no worker {name[:200]!r}", field=field)
    decode, prefill = found
    if not (decode and prefill and decode.ready and prefill.ready):
        return None
    if not decode.takes_state_of(prefill):
        parts = "; ".join(differences(prefill.report.status.fingerprint, decode.report.status.fingerprint))
        raise InvalidRequestError(f"{prefill.id} cannot hand off to {decode.id}: {parts}", field="prefill_worker")
    return decode


def projector(binding: Binding, workers: Sequence[WorkerView], field: str) -> str | None:
    """The projector for a request's images, of which `field` is the first. None: no worker is ready with one now."""
    having = [worker for worker in workers if binding.reaches(worker) and worker.report.projector]
    if not having and not any(worker.state == "loading" or not worker.tried for worker in workers):
        raise InvalidRequestError(
            f"{field} has an image, but {binding.model} takes no images: "
            "none of its workers has a projector (--mmproj)",
            field=field,
        )
    # The same one every time, since an image's cached state belongs to its projector.
    ready = [(worker.role == "decode", worker.report.projector) for worker in having if worker.ready]
    return min(ready)[1] if ready else None


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The parts in which two fingerprints differ, such as "type_k: f16 vs q8_0"."""
    return [
        f"{part}: {ours.get(part, '')[:40]} vs {theirs.get(part, '')[:40]}"
        for part in sorted({*ours, *theirs})
        if ours.get(part) != theirs.get(part)
    ]


def mismatches(workers: Sequence[WorkerView]) -> list[pb.Mismatch]:
    """Pairs that cannot hand off, although they name one model or the prefill worker has no other partner."""
    known = [worker for worker in workers if worker.model]
    decoders = [worker for worker in known if worker.role != "prefill"]
    found = []
    for prefill in (worker for worker in known if worker.role != "decode"):
        alone = not any(decode.takes_state_of(prefill) for decode in decoders)
        for decode in decoders:
            if not decode.takes_state_of(prefill) and (alone or decode.model == prefill.model):
                parts = differences(prefill.report.status.fingerprint, decode.report.status.fingerprint)
                found.append(pb.Mismatch(prefill_worker=prefill.id, decode_worker=decode.id, differences=parts))
    return found
