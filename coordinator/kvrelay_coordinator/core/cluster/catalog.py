"""The models that the fleet serves, and which of them a request means."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvrelay.errors import InvalidRequestError, ModelNotFoundError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.core.cluster.workers import WorkerView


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


def _decoders_first(workers: Sequence[WorkerView]) -> Sequence[WorkerView]:
    """The workers that decode, or all of them if none does."""
    return [worker for worker in workers if worker.role != "prefill"] or workers


def _context_tokens(workers: Sequence[WorkerView]) -> int:
    return max(worker.report.context_tokens for worker in _decoders_first(workers))


def names_of(model: str) -> list[str]:
    """The names that a model answers to: each one in a list of aliases, and the whole list."""
    names = [*(name.strip() for name in model.split(",")), model]
    return list(dict.fromkeys(filter(None, names)))


def list_models(workers: Sequence[WorkerView]) -> list[pb.Model]:
    """Every model that a worker has, or had when it last answered."""
    return [_describe(model, workers) for model in sorted({worker.model for worker in workers if worker.model})]


def _describe(model: str, workers: Sequence[WorkerView]) -> pb.Model:
    serving = [worker for worker in workers if worker.model == model]
    report = _decoders_first(serving)[0].report
    return pb.Model(
        name=model,
        aliases=[name for name in names_of(model) if name != model],
        context_tokens=_context_tokens(serving),
        n_vocab=report.n_vocab,
        architecture=report.architecture,
        workers=sum(worker.ready for worker in serving),
        pooling=report.pooling,
        dimensions=report.dimensions,
        takes_images=any(worker.report.projector for worker in serving),
    )


def _may_turn_out_to_serve(worker: WorkerView, name: str) -> bool:
    if worker.state == "loading" and not worker.model:
        # Without an alias, a model's name is a part of its path or repository.
        return name in (worker.report.alias or worker.report.status.source)
    return not worker.tried


class Catalog:
    """Decides which model a request's name means.

    A cluster of one model answers to any name, unless `strict`, but never to that of another model that it has served.
    """

    def __init__(self, workers: Sequence[WorkerView], *, strict: bool = False) -> None:
        self._workers, self._strict = workers, strict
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

    def clashes(self, model: str) -> Iterator[str]:
        """A warning for each of a model's names under which workers have different architectures."""
        for name in names_of(model):
            examples = {w.report.architecture: w.id for w in self._workers if name in names_of(w.model)}
            if len(examples) > 1:
                found = ", ".join(f"{architecture} on {worker}" for architecture, worker in sorted(examples.items()))
                yield f"the name {name!r} stands for different architectures ({found}): give each its own --alias"

    def describe(self, name: str) -> pb.Model | None:
        """The model that answers to `name`, or None if it is too early to say. Raises as `bind` does."""
        models = self._models_meant(name)
        if not models:
            return None
        return _describe(name if name in models else min(models), self._workers)

    def bind(self, name: str, weights: str = "", task: Task | None = None) -> Binding | None:
        """Chooses the weights for a request, or returns None if no worker is ready for it now.

        `weights` is given where a stream is resumed or a worker is named. Raises ModelNotFoundError, or
        InvalidRequestError if the request has to name a model and does not.
        """
        models = {name} if weights else self._models_meant(name)
        named = [w for w in self._workers if w.model in models and weights in ("", w.weights)]
        # One file may be served under one name both to generate and to embed.
        named = [w for w in named if Task.of(w.report.pooling) is task] or named
        ready = [worker for worker in named if worker.ready]
        if not ready:
            return None
        chosen = min(_decoders_first(ready), key=lambda worker: worker.slots_taken / worker.report.status.slots)
        same = [w for w in named if (w.model, w.weights) == (chosen.model, chosen.weights)]
        # Any of them may come to serve the request.
        least = min((worker.report for worker in _decoders_first(same)), key=lambda report: report.rotation_tokens)
        return Binding(
            model=chosen.model,
            weights=chosen.weights,
            context_tokens=_context_tokens(same),
            n_vocab=chosen.report.n_vocab,
            kins=frozenset(kin for worker in same for kin in worker.report.accepts_kin),
            rotation_tokens=least.rotation_tokens,
            no_rotation=least.no_rotation,
            pooling=chosen.report.pooling,
            dimensions=chosen.report.dimensions,
            pool_call_tokens=chosen.report.pool_call_tokens,
        )

    def _models_meant(self, name: str) -> set[str]:
        """The models that answer to a name. Empty means wait: it may be one whose worker is still on its way."""
        known = [worker for worker in self._workers if worker.model]
        if named := {model for model in {worker.model for worker in known} if name in names_of(model)}:
            return named
        if not known or (name and any(_may_turn_out_to_serve(worker, name) for worker in self._workers)):
            return set()
        offered = {worker.model for worker in _decoders_first(known)}
        serves = f"this cluster serves {', '.join(sorted(offered))}"
        if name in self._served_names:
            if len(known) < len(self._workers):
                return set()  # a worker that has not said what it has may be the one
            raise ModelNotFoundError(f"no worker has the model {name[:200]!r} any more: {serves}", field="model")
        # Even a strict cluster needs no name for the only model that it has ever had.
        no_guess = not name and self._served.keys() <= {worker.model for worker in known}
        if len(offered) == 1 and (no_guess or not self._strict):
            return offered
        if name:
            raise ModelNotFoundError(f"there is no model {name[:200]!r}: {serves}", field="model")
        raise InvalidRequestError(f"name a model: {serves}", field="model")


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
