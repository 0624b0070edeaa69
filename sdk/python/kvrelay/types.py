"""What the SDK returns. The comments in proto/kvrelay/v1/inference.proto define each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Started:
    """What is known of a request once it is admitted."""

    request_id: str
    model: str
    weights: str
    seed: int
    prompt_tokens: list[int]
    prompts_digest: str
    system_fingerprint: str = ""


@dataclass(frozen=True)
class Progress:
    """How far a choice is from its next token."""

    choice: int
    phase: str
    done_tokens: int
    total_tokens: int
    cached_tokens: int = 0
    # In the phase "loading": from 0 to 1.
    load_progress: float = 0.0


@dataclass(frozen=True)
class Fallback:
    reason: str
    worker: str
    detail: str


@dataclass(frozen=True)
class VerifiedReceipt:
    n_tokens: int
    next_pos: int
    sections: int
    last_page_key: str
    digest: str


@dataclass(frozen=True)
class Trace:
    """How one choice was served."""

    route: str
    route_reason: str
    prefill_worker: str
    decode_worker: str
    prompt_tokens: int
    cached_tokens: int
    prefill_evaluated: int
    decode_evaluated: int
    replayed: int
    state_bytes: int
    wire_bytes: int
    attempts: int
    fallback_reason: str
    fallbacks: list[Fallback]
    drafted: int
    accepted: int
    receipt: VerifiedReceipt | None
    tokenize_ms: float
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    restore_ms: float
    first_token_ms: float
    decode_ms: float
    total_ms: float
    planned_ms: float
    dropped_tokens: int
    images_encoded: int
    mixed_weights: bool
    loosened: list[str] = field(default_factory=list)
    max_produced_gap_ms: float = 0.0
    moves: int = 0


@dataclass(frozen=True)
class Logprob:
    token: int
    piece: bytes
    logprob: float
    control: bool


@dataclass(frozen=True)
class TokenLogprobs:
    chosen: Logprob
    top: list[Logprob]


@dataclass(frozen=True)
class ToolCallDelta:
    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Delta:
    """New tokens of one choice, and the text that they settle."""

    choice: int
    tokens: list[int]
    text: str
    reasoning: str
    tool_calls: list[ToolCallDelta]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    trace: Trace | None
    stop_sequence: str = ""
    reasoning_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    mirostat_mu: float | None = None


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


def _append_text(owner: object, name: str, piece: str) -> None:
    """Appends to a string attribute, in a time that follows the piece's length and not the string's."""
    if piece:
        # Python grows a string in place only while a local variable is its one owner.
        text = getattr(owner, name)
        setattr(owner, name, "")
        text += piece
        setattr(owner, name, text)


@dataclass
class Choice:
    """The deltas of one choice, joined."""

    index: int
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    trace: Trace | None = None
    stop_sequence: str = ""
    reasoning_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    def add(self, delta: Delta) -> None:
        """Joins the choice's next delta to it."""
        self.tokens += delta.tokens
        _append_text(self, "text", delta.text)
        _append_text(self, "reasoning", delta.reasoning)
        self.prompt_logprobs += delta.prompt_logprobs
        self.logprobs += delta.logprobs
        self.reasoning_tokens += delta.reasoning_tokens
        self.finish_reason, self.trace, self.stop_sequence = delta.finish_reason, delta.trace, delta.stop_sequence
        for part in delta.tool_calls:
            if part.index == len(self.tool_calls):
                self.tool_calls.append(ToolCall(part.id, part.name))
            _append_text(self.tool_calls[part.index], "arguments", part.arguments)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a chat message, to send back in the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class Completion:
    """A finished request. The properties are those of its first choice."""

    started: Started
    choices: list[Choice]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].tokens

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        return self.choices[0].logprobs

    @property
    def prompt_logprobs(self) -> list[TokenLogprobs]:
        return self.choices[0].prompt_logprobs

    @property
    def finish_reason(self) -> FinishReason:
        assert self.choices[0].finish_reason is not None
        return self.choices[0].finish_reason

    @property
    def trace(self) -> Trace:
        assert self.choices[0].trace is not None
        return self.choices[0].trace


@dataclass(frozen=True)
class Infill:
    """A prompt that asks a code model for the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str = ""
    # The start of the answer, which is already written.
    middle: str = ""
    # Other files of the project, as pairs of a name and a text.
    files: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Embeddings:
    """The vectors of some inputs."""

    model: str
    # One for each input. From a model without pooling, it is the vectors of all the input's tokens, end to end.
    vectors: list[list[float]]
    dimensions: int
    n_tokens: int


@dataclass(frozen=True)
class Ranking:
    """How well each of some documents answers a query."""

    model: str
    # In the order of the documents. Higher is more relevant.
    scores: list[float]
    n_tokens: int

    @property
    def order(self) -> list[int]:
        """The documents' indexes, the most relevant first."""
        return sorted(range(len(self.scores)), key=self.scores.__getitem__, reverse=True)


@dataclass(frozen=True)
class ModelDescription:
    """How a model's workers build its prompts."""

    model: str
    chat_template: str
    bos_token: str
    eos_token: str
    # The sampling options that they set for a request that leaves them out.
    defaults: dict[str, Any]
    tool_use_template: str
    takes_infill: bool
    template_caps: dict[str, bool]


@dataclass(frozen=True)
class Model:
    """A model that the cluster serves, or that one of its hosts offers."""

    name: str
    context_tokens: int
    n_vocab: int
    architecture: str
    workers: int
    aliases: list[str] = field(default_factory=list)
    pooling: str = ""
    takes_images: bool = False
    dimensions: int = 0
    # "loaded", "loading" or "unloaded".
    status: str = ""
    load_progress: float = 0.0
    # Why a host could not load it.
    failure: str = ""
    exit_code: int = 0
    hosts: list[str] = field(default_factory=list)
    size_bytes: int = 0
    queued: int = 0
    running: int = 0
    cells: int = 0
    cells_used: int = 0


@dataclass(frozen=True)
class HeldModel:
    name: str
    # "loaded", "loading", "queued" or "unloading".
    state: str


@dataclass(frozen=True)
class HostStatus:
    """A process that loads models on demand."""

    id: str
    address: str
    state: str
    models: list[HeldModel]
    models_max: int
    detail: str


@dataclass(frozen=True)
class Loading:
    """The host that was told to load a model. `changed` is false if it had it, or was loading it, already."""

    model: str
    host: str
    changed: bool


@dataclass(frozen=True)
class Unloading:
    """The hosts that had a model, and were told to unload it."""

    model: str
    hosts: list[str]


@dataclass(frozen=True)
class LenderStatus:
    """A machine that holds some of a worker's layers."""

    address: str
    state: str
    detail: str
    devices: list[str]
    plain: bool
    round_trip_s: float
    sent_weight_bytes: int
    cached_weight_bytes: int
    sent_bytes: int
    received_bytes: int
    round_trips: int


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    address: str
    role: str
    healthy: bool
    state: str
    model: str
    source: str
    backend: str
    fingerprint: dict[str, str]
    slots: int
    slots_busy: int
    cells: int
    cells_used: int
    resets: int
    evaluated_tokens: int
    cache_bytes: int
    open_calls: int
    disk_cache_bytes: int
    lenders: list[LenderStatus] = field(default_factory=list)


@dataclass(frozen=True)
class Mismatch:
    prefill_worker: str
    decode_worker: str
    differences: list[str]


@dataclass(frozen=True)
class Link:
    sender: str
    receiver: str
    address: str
    state: str
    bytes_per_s: float
    detail: str


@dataclass(frozen=True)
class Status:
    """The cluster, as one coordinator sees it."""

    workers: list[WorkerStatus]
    mismatches: list[Mismatch]
    queued: int
    running: int
    requests: int
    handoffs: int
    fallbacks: dict[str, int]
    links: list[Link] = field(default_factory=list)
    moves: int = 0
    models: list[Model] = field(default_factory=list)
    hosts: list[HostStatus] = field(default_factory=list)


@dataclass(frozen=True)
class RequestInfo:
    """A request that runs or waits. proto/kvrelay/v1/operator.proto defines its fields."""

    id: str
    client_request_id: str
    key: str
    model: str
    api: str
    phase: str
    priority: int
    prompt_tokens: int
    generated_tokens: int
    age_s: float
    workers: list[str]


@dataclass(frozen=True)
class StateInfo:
    """What a state file holds."""

    version: int
    model: str
    fingerprint: dict[str, str]
    cache_salt: str
    tokens: list[int]
    # The token counts at which it has checkpoints.
    checkpoints: list[int]
    state_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class LoadedState:
    """Where a state file went."""

    worker: str
    n_tokens: int
    state_bytes: int
    rebuilt: bool = False
