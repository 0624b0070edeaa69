"""The models that the fleet serves, and which of them a request means."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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

    @property
    def system_fingerprint(self) -> str:
        """Names the weights and their adapters in answers, so that clients can tell when an alias has changed hands."""
        return "fp_" + hashlib.sha256(self.weights.encode()).hexdigest()[:12]

    def covers(self, worker: WorkerView) -> bool:
        return worker.weights == self.weights and worker.model == self.model

    def reaches(self, worker: WorkerView) -> bool:
        return self.covers(worker) or (worker.weights != self.weights and worker.report.kin in self.kins)


Pin = Binding


def _decoders_first(workers: Sequence[WorkerView]) -> Sequence[WorkerView]:
    return [worker for worker in workers if worker.role != "prefill"] or workers


def _context_tokens(workers: Sequence[WorkerView]) -> int:
    return max(worker.report.context_tokens for worker in _decoders_first(workers))


def names_of(model: str) -> list[str]:
    """The names that a model answers to: each one in a list of aliases, and the whole list."""
    names = [*(name.strip() for name in model.split(",")), model]
    return list(dict.fromkeys(filter(None, names)))


def list_models(workers: Sequence[WorkerView]) -> list[pb.Model]:
    models = []
    for name in sorted({worker.model for worker in workers if worker.model}):
        serving = [worker for worker in workers if worker.model == name]
        report = _decoders_first(serving)[0].report
        models.append(
            pb.Model(
                name=name,
                context_tokens=_context_tokens(serving),
                n_vocab=report.n_vocab,
                architecture=report.architecture,
                workers=sum(worker.ready for worker in serving),
            )
        )
    return models


def _model_meant(name: str, workers: Sequence[WorkerView]) -> str | None:
    known = [worker for worker in workers if worker.model]
    if any(worker.model == name for worker in known):
        return name
    # Without an alias, a model's name is a part of its path or repository.
    loading = (worker.report for worker in workers if worker.state == "loading" and not worker.model)
    if not known or (name and any(name in (report.alias or report.status.source) for report in loading)):
        return None  # it may be the one that is on its way
    if len(names := sorted({worker.model for worker in _decoders_first(known)})) == 1:
        return names[0]
    if name:
        raise ModelNotFoundError(
            f"there is no model {name[:200]!r}: this cluster serves {', '.join(names)}", field="model"
        )
    raise InvalidRequestError(f"name a model: this cluster serves {', '.join(names)}", field="model")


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


def pin(name: str, weights: str, workers: Sequence[WorkerView]) -> Binding | None:
    """None means that no worker is ready for it now. `weights` is empty, unless a stream is being resumed."""
    model = name if weights else _model_meant(name, workers)
    ready = [worker for worker in workers if worker.ready and worker.model == model and weights in ("", worker.weights)]
    if not ready:
        return None
    chosen = min(_decoders_first(ready), key=lambda worker: worker.slots_taken / worker.report.status.slots)
    same = [worker for worker in workers if (worker.model, worker.weights) == (chosen.model, chosen.weights)]
    kins = frozenset(kin for worker in same for kin in worker.report.accepts_kin)
    # Any of them may come to serve the request.
    least = min((worker.report for worker in _decoders_first(same)), key=lambda report: report.rotation_tokens)
    n_vocab, context_tokens = chosen.report.n_vocab, _context_tokens(same)
    return Binding(
        chosen.model, chosen.weights, context_tokens, n_vocab, kins, least.rotation_tokens, least.no_rotation
    )


class Catalog:
    def __init__(self, workers: Sequence[WorkerView]) -> None:
        self._workers = workers

    def bind(self, name: str, weights: str = "") -> Binding | None:
        return pin(name, weights, self._workers)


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
    return [
        f"{part}: {ours.get(part, '')[:40]} vs {theirs.get(part, '')[:40]}"
        for part in sorted({*ours, *theirs})
        if ours.get(part) != theirs.get(part)
    ]


def mismatches(workers: Sequence[WorkerView]) -> list[pb.Mismatch]:
    """Pairs that look meant for each other: they name one model, or the prefill worker has no partner at all."""
    known = [worker for worker in workers if worker.model]
    decoders = [worker for worker in known if worker.role != "prefill"]
    found = []
    for sender in (worker for worker in known if worker.role != "decode"):
        alone = not any(receiver.takes_state_of(sender) for receiver in decoders)
        for receiver in decoders:
            if not receiver.takes_state_of(sender) and (alone or receiver.model == sender.model):
                parts = differences(sender.report.status.fingerprint, receiver.report.status.fingerprint)
                found.append(pb.Mismatch(prefill_worker=sender.id, decode_worker=receiver.id, differences=parts))
    return found
