"""What happened in a run, as one line of JSON for each record. It judges nothing, and keeps nothing in memory.

Times are seconds since the history was opened.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

Outcome = Literal["answered", "cancelled", "error", "hung"]
IncidentKind = Literal["leak", "death", "traceback", "drain", "stuck", "hostile", "operator"]


@dataclass
class Answer:
    """One choice, as its client saw it."""

    tokens: list[int] = field(default_factory=list)
    # For each token, (id, logprob) of itself and then of the most likely tokens.
    logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    # Each is id, name and arguments.
    tool_calls: list[list[str]] = field(default_factory=list)
    finish_reason: str | None = None
    route: str = ""
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    fallbacks: list[str] = field(default_factory=list)
    # The workers that wrote it, or were lost while they did.
    decode_workers: list[str] = field(default_factory=list)
    first_token_s: float | None = None
    # Start and end of the longer silences between its tokens.
    silences: list[tuple[float, float]] = field(default_factory=list)
    moves: int = 0


@dataclass
class Request:
    """One request, and all that came back."""

    name: str
    kind: str
    client: int
    # The arguments of the SDK's `stream`.
    options: dict[str, Any]
    start_s: float
    end_s: float = 0.0
    outcome: Outcome = "hung"
    # "cancel" or "stall", if the client did that.
    mischief: str = ""
    error_code: str = ""
    error: str = ""
    request_id: str = ""
    weights: str = ""
    prompt_tokens: int = 0
    answers: list[Answer] = field(default_factory=list)


@dataclass
class Fault:
    """One fault, from when it struck until it was undone."""

    kind: str
    lane: str
    target: str
    start_s: float
    end_s: float
    # False if it met no work, as a frame fault does when no state is sent.
    landed: bool
    # The workers that could serve nobody meanwhile.
    disabled: list[str] = field(default_factory=list)


@dataclass
class Memory:
    """One sample of a server's resident memory."""

    at_s: float
    node: str
    pid: int
    rss_bytes: int


@dataclass
class Incident:
    """Something that no sound cluster does, seen outside any request."""

    at_s: float
    kind: IncidentKind
    detail: str


@dataclass
class Healed:
    """The faults are over. What follows must find a whole cluster."""

    at_s: float


@dataclass
class Fleet:
    """The servers of the run."""

    # The digest of each worker's weights, by its name.
    weights: dict[str, str]
    coordinators: list[str]
    # The model of those workers, which a request that names none means. Any other is a host's.
    model: str = ""


@dataclass
class Offer:
    """From now on, an answer to a request for this model may come from these weights, and from no others."""

    at_s: float
    model: str
    weights: list[str]


Record = Request | Fault | Memory | Incident | Healed | Fleet | Offer
_TYPES = {kind.__name__: kind for kind in (Request, Fault, Memory, Incident, Healed, Fleet, Offer)}


class History:
    """Writes records to a file, and counts them."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w", encoding="utf-8", buffering=1)
        self._opened_s = time.monotonic()
        self.requests = self.landed_faults = self.incidents = 0
        # Answers that have had their first token, by the model that they named, if any.
        self.begun: Counter[str | None] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def now_s(self) -> float:
        return round(time.monotonic() - self._opened_s, 3)

    def add(self, record: Record) -> None:
        self.requests += isinstance(record, Request)
        self.landed_faults += isinstance(record, Fault) and record.landed
        self.incidents += isinstance(record, Incident)
        line = json.dumps({"type": type(record).__name__, **vars(record)}, default=vars, separators=(",", ":"))
        self._file.write(line + "\n")


def read(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8") as file:
        for line in file:
            fields = json.loads(line)
            record: Record = _TYPES[fields.pop("type")](**fields)
            if isinstance(record, Request):
                record.answers = [Answer(**answer) for answer in fields["answers"]]
                # JSON has only strings for keys.
                if bias := record.options.get("logit_bias"):
                    record.options["logit_bias"] = {int(token): value for token, value in bias.items()}
            yield record
