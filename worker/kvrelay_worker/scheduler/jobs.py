"""A job is all that one call holds in a slot. Once granted, only the engine thread changes it."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.faults import Fault
from kvrelay_common.pages import START, Chain, Position
from kvrelay_worker.engine.context import Logits, Patch
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.engine.sampler import Pick, Sampler
from kvrelay_worker.engine.scorer import Scorer
from kvrelay_worker.state.cache import Staging
from kvrelay_worker.state.sections import Section

# A prompt's first token is due once it has waited this many times what its evaluation takes alone.
_DEADLINE_STRETCH = 2


class State(Enum):
    """What a slot is doing. TRANSITIONS has every way from one state to another."""

    FREE = auto()
    LEASED = auto()  # holds no cells
    RESTORING = auto()
    PREFILLING = auto()  # evaluates tokens that are already known: the prompt, or a replay
    DECODING = auto()
    WAITING = auto()  # holds all its tokens, to be sent, committed or archived
    POISONED = auto()


TRANSITIONS = {
    State.FREE: {State.LEASED},
    State.LEASED: {State.RESTORING, State.PREFILLING, State.POISONED, State.FREE},
    State.RESTORING: {State.LEASED, State.PREFILLING, State.DECODING, State.WAITING, State.POISONED, State.FREE},
    State.PREFILLING: {State.DECODING, State.WAITING, State.POISONED, State.FREE},
    State.DECODING: {State.WAITING, State.POISONED, State.FREE},
    State.WAITING: {State.DECODING, State.POISONED, State.FREE},
    State.POISONED: {State.LEASED, State.FREE},
}


class Ending(Enum):
    """What follows a restore."""

    RESUME = auto()  # state from a cache, ours or a peer's: evaluate the rest
    APPLY = auto()  # DECODE_APPLY: give a receipt, and decode
    PUT = auto()  # STATE_PUT: give a receipt, and wait


class Sampled(NamedTuple):
    """A stream's next token."""

    pick: Pick
    # It is one of those that end an answer.
    end: bool
    # When its client should get it, if that is later than it can.
    release_s: float
    # On a step's first token: how many drafts the step checked.
    drafted: int = 0
    accepted: bool = False


class Advanced(NamedTuple):
    """The slot holds `n_tokens` now. `sections` are the checkpoint and logits taken there, if any."""

    n_tokens: int
    progress: wpb.PrefillProgress
    sections: list[Section]


class Recomputed(NamedTuple):
    """A fault from which the worker recovered by itself, by computing again."""

    fault: Fault


class Paused(NamedTuple):
    """A stream that is moving has stopped. `rest` is its state that has yet to be sent, or why there is none."""

    rest: list[Section] | Fault


class Leave(NamedTuple):
    """The worker wants to be rid of the job. A stream that can move is asked to, and any other job ends with `why`."""

    why: Fault


_Report = wpb.PromptLogprobs | wpb.Receipt | wpb.Committed | wpb.Sent | wpb.Manifest
# A Fault is a job's last event.
Event = Sampled | Advanced | Paused | Recomputed | Leave | _Report | Fault


class Window(NamedTuple):
    size: int
    keep: int


@dataclass(eq=False)
class Pause:
    """The stop of a stream whose first `sent_tokens` have reached another worker."""

    sent_tokens: int
    # Once it has stopped: the logits that follow its last token.
    row: Logits | None = None


@dataclass
class Answer:
    """The goal of generating tokens after the prompt."""

    sampler: Sampler
    tokens_to_come: int
    logprobs: int | None
    window: Window | None = None
    # When its client gets its last token, and how long after it was sampled that is.
    release_s: float = 0.0
    lead_s: float = 0.0
    # How many of its slot's whole pages have been offered to the cache.
    filled_pages: int = 0
    pause: Pause | None = None


@dataclass(frozen=True)
class SendState:
    """The goal of holding the prompt's state until it has been sent to another worker, or to a file."""


@dataclass(frozen=True)
class StoreState:
    """The goal of leaving the prompt's state in this worker's cache."""


Goal = Answer | SendState | StoreState


@dataclass
class Load:
    """What a restore has observed so far, on its way to the state of the first `n_tokens`."""

    n_tokens: int
    # Where sections from a peer wait to be verified.
    staging: Staging | None
    paged_tokens: int = 0
    last_page_key: bytes = b""
    checkpoint: Section | None = None
    logits: Section | None = None
    received_digests: list[bytes] = field(default_factory=list)
    received_bytes: int = 0

    @property
    def row(self) -> Logits | None:
        return self.logits.data.view("<f4") if self.logits else None


@dataclass(eq=False)
class Job:
    """One call's tokens, its goal, and an account of what its slot holds of them."""

    work: wpb.Work
    # The prompt and every generated token, less those that a window dropped. `chain` catches up only when needed.
    tokens: list[int]
    chain: Chain
    n_prompt: int
    # Called on the event loop.
    deliver: Callable[[Event], None]
    goal: Goal = SendState()

    slot: int = field(init=False)
    # How its sections' bytes are made up.
    packer: Packer = field(init=False)
    created_s: float = field(default_factory=time.monotonic)
    # When its first token is due.
    deadline_s: float = 0.0
    # Cleared when the slot's state stops being what its keys say: it came from other weights, or its window wrapped.
    cacheable: bool = True
    # Set until the prompt's own logprobs are all reported. Each of its tokens then gets a row of logits.
    scorer: Scorer | None = None
    # Its state comes from a stream that is running elsewhere.
    moves_in: bool = False
    lease: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    state: State = State.FREE
    fault: Fault | None = None
    # What the slot holds.
    n_tokens: int = 0
    next_pos: Position = START
    load: Load | None = None
    progress: wpb.PrefillProgress = field(default_factory=wpb.PrefillProgress)
    # Where a prefill must pause for a checkpoint, ascending.
    stops: list[int] = field(default_factory=list)
    # Where the prompt parts from a cached one that had no checkpoint near.
    branch_tokens: int = 0
    # Where the prompt's images end.
    image_ends: list[int] = field(default_factory=list)
    # Encoded tiles that wait to be evaluated, by their first token.
    patches: dict[int, Patch] = field(default_factory=dict)
    archived_tokens: int = 0
    # Keys of the cached sections that went into the slot.
    sources: list[bytes] = field(default_factory=list)
    # Set while the slot holds, or expects, state from a handoff.
    staging: Staging | None = None

    def become(self, state: State) -> None:
        assert state is self.state or state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state

    def advance(self, count: int) -> None:
        """Notes that the slot has taken so many more tokens of text."""
        self.n_tokens, self.next_pos = self.n_tokens + count, Position(self.next_pos + count)

    def extend_chain(self) -> None:
        """Gives the chain the keys of the tokens that the slot has taken since it was last needed."""
        if len(self.chain.tokens) < self.n_tokens:
            self.chain.extend(self.tokens[len(self.chain.tokens) : self.n_tokens])

    def set_deadline(self, prefill_s: float) -> None:
        """A short prompt is due sooner than a long one, and so is one that has waited at its coordinator."""
        self.deadline_s = self.created_s - self.work.waited_s + _DEADLINE_STRETCH * prefill_s

    @property
    def is_running(self) -> bool:
        return self.state is State.DECODING or self.state is State.PREFILLING

    @property
    def answer(self) -> Answer | None:
        """The goal, if that is to generate."""
        return self.goal if isinstance(self.goal, Answer) else None

    @property
    def is_arriving(self) -> bool:
        """Whether it is a moving stream whose state is not whole yet."""
        return self.moves_in and self.state in (State.LEASED, State.RESTORING)

    @property
    def pause(self) -> Pause | None:
        return self.goal.pause if isinstance(self.goal, Answer) else None

    @property
    def is_answered(self) -> bool:
        """Whether it has sampled its last token."""
        return isinstance(self.goal, Answer) and not self.goal.tokens_to_come

    @property
    def tokens_to_come(self) -> int:
        return self.answer.tokens_to_come if self.answer else 0

    def most_tokens(self, slot_tokens: int) -> int:
        """The most tokens that its slot will hold at once."""
        return min(slot_tokens, self.answer.window.size) if self.answer and self.answer.window else slot_tokens
