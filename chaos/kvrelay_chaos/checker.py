"""Reads a history, and says whether the promises held. It sees nothing of the cluster but that history."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvrelay.errors import UnavailableError
from kvrelay_chaos import measures
from kvrelay_chaos.history import Fault, Fleet, Healed, Incident, Memory, Offer, Record, Request
from kvrelay_chaos.oracle import Oracle
from kvrelay_common.pages import PAGE_TOKENS

# A coordinator hears of a worker's return a little after the harness does.
_NOTICE_S = 2.0


@dataclass
class Report:
    """The verdict on a run, and its figures."""

    requests: int = 0
    answered: int = 0
    cancelled: int = 0
    stalled: int = 0
    # Only those that landed.
    faults: int = 0
    wrong: int = 0
    # Errors while a healthy worker existed, and requests that never ended.
    failed: int = 0
    # Errors while none existed.
    excused: int = 0
    leaked: int = 0
    # Every broken promise, in words.
    problems: list[str] = field(default_factory=list)
    # "wrong" or "failed", by the name of the request.
    verdicts: dict[str, str] = field(default_factory=dict)

    checked_tokens: int = 0
    # Their logprobs were right, and rounding within the tolerance could have changed which token was drawn.
    undecided_tokens: int = 0
    largest_drift: float = 0.0
    handoffs: int = 0
    # Choices that found at least a page in a cache.
    cache_hits: int = 0
    drafted: int = 0
    accepted: int = 0
    requests_by_kind: dict[str, int] = field(default_factory=dict)
    requests_by_weights: dict[str, int] = field(default_factory=dict)
    fallbacks: dict[str, int] = field(default_factory=dict)
    pauses: dict[str, measures.Pauses] = field(default_factory=dict)
    memory: dict[str, measures.Footprint] = field(default_factory=dict)
    # Of running streams, with their state.
    moves: int = 0
    requests_by_model: dict[str, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems

    def blame(self, request: Request, verdict: str, why: str) -> None:
        self.wrong += verdict == "wrong"
        self.failed += verdict == "failed"
        self.verdicts.setdefault(request.name, verdict)
        label = f"{request.name} ({request.kind}, id {request.request_id or 'none'}, at {request.start_s:.1f} s)"
        self.problems.append(f"{verdict}: request {label}: {why}")


def _model_of(request: Request, fleet: Fleet) -> str:
    return str(request.options.get("model", fleet.model))


def _is_excused(request: Request, fleet: Fleet, faults: Sequence[Fault]) -> bool:
    """Whether it was told that nobody could serve it, at a time when that was true.

    A request for a host's model never is: it must wait for a host, and for a load.
    """
    if _model_of(request, fleet) != fleet.model:
        return False
    able = {name for name, weights in fleet.weights.items() if request.weights in ("", weights)}
    current = [fault for fault in faults if fault.start_s <= request.end_s <= fault.end_s + _NOTICE_S]
    return request.error_code == UnavailableError.code and able <= {name for f in current for name in f.disabled}


def _rightful_weights(request: Request, offers: Sequence[Offer]) -> set[str]:
    """Those that its model's name stood for at some time while it ran. `offers` are that model's, in order."""
    earlier = [offer for offer in offers if offer.at_s < request.start_s]
    return {weights for offer in offers[max(len(earlier) - 1, 0) :] for weights in offer.weights}


def _check_answers(
    report: Report, request: Request, oracles: Mapping[str, Oracle], model: str, offers: Mapping[str, Sequence[Offer]]
) -> None:
    if oracle := oracles.get(request.weights):
        if offers and request.weights not in _rightful_weights(request, offers.get(model, [])):
            owner = next((name for name, own in offers.items() if any(request.weights in o.weights for o in own)), "?")
            whose = "weights that had been replaced" if owner == model else f"the weights of {owner}"
            report.blame(request, "wrong", f"it asked for {model}, and was served from {whose}")
        elif problem := oracle.problem(request):
            report.blame(request, "wrong", problem)
    elif request.weights or request.outcome == "answered" or any(answer.tokens for answer in request.answers):
        report.blame(request, "wrong", f"it was served from unknown weights {request.weights!r}")


def _count(report: Report, request: Request) -> None:
    report.requests += 1
    report.answered += request.outcome == "answered"
    report.cancelled += request.outcome == "cancelled"
    report.stalled += request.mischief == "stall"
    report.handoffs += sum(answer.route == "remote" for answer in request.answers)
    report.moves += sum(answer.moves for answer in request.answers)
    report.drafted += sum(answer.drafted for answer in request.answers)
    report.accepted += sum(answer.accepted for answer in request.answers)
    report.cache_hits += sum(answer.cached_tokens >= PAGE_TOKENS for answer in request.answers)


def check(records: Iterable[Record], oracles: Mapping[str, Oracle]) -> Report:
    """Judges a history, which it reads once. `oracles` are by the digest of their weights."""
    report, fleet, healed = Report(), Fleet({}, []), False
    faults: list[Fault] = []
    samples: list[Memory] = []
    errors: list[Request] = []
    silences: list[measures.Silence] = []
    kinds, weights, fallbacks = Counter[str](), Counter[str](), Counter[str]()
    models = Counter[str]()
    offers: dict[str, list[Offer]] = defaultdict(list)
    handing_off: set[int] = set()
    succeeded = False
    for record in records:
        match record:
            case Fleet():
                fleet = record
            case Offer():
                offers[record.model].append(record)
            case Healed():
                healed = True
            case Fault():
                faults.append(record)
            case Memory():
                samples.append(record)
            case Incident():
                report.leaked += record.kind == "leak"
                report.problems.append(f"{record.kind}: {record.detail}")
            case Request():
                _count(report, record)
                model = _model_of(record, fleet)
                _check_answers(report, record, oracles, model, offers)
                models[model] += 1
                kinds[record.kind] += 1
                weights[record.weights[:12] or "none"] += 1
                for answer in record.answers:
                    fallbacks.update(answer.fallbacks)
                    silences += [measures.Silence(*span, answer.decode_workers) for span in answer.silences]
                if record.outcome == "hung":
                    report.blame(record, "failed", "it never ended")
                elif record.outcome == "error":
                    errors.append(replace(record, options={"model": model}, answers=[]))
                elif record.outcome == "answered" and record.kind != "probe":
                    succeeded = True
                elif record.outcome == "answered" and healed and record.answers[0].route == "remote":
                    handing_off.add(record.client)

    # Only now: a fault is recorded when it ends, which may be after the requests that it broke.
    for request in errors:
        if _is_excused(request, fleet, faults):
            report.excused += 1
        else:
            report.blame(request, "failed", f"{request.error_code}: {request.error}")
    report.faults = sum(fault.landed for fault in faults)
    demands = {
        "no fault landed": report.faults > 0,
        "no request succeeded": succeeded,
        "the cluster was never healed": healed,
        **{f"after healing, {name} handed nothing off": i in handing_off for i, name in enumerate(fleet.coordinators)},
    }
    report.problems += [complaint for complaint, met in demands.items() if not met]

    report.checked_tokens = sum(oracle.checked_tokens for oracle in oracles.values())
    report.undecided_tokens = sum(oracle.undecided_tokens for oracle in oracles.values())
    report.largest_drift = max((oracle.largest_drift for oracle in oracles.values()), default=0.0)
    report.requests_by_kind, report.requests_by_weights = dict(kinds.most_common()), dict(weights.most_common())
    report.requests_by_model = dict(models.most_common())
    report.fallbacks = dict(fallbacks.most_common())
    report.pauses, report.memory = measures.pauses(faults, silences), measures.footprints(samples)
    return report
