"""Chooses a context size and an offload that fit in memory. It does no I/O: the caller says what a sizing needs."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_worker.errors import TooLargeError

HOST = "CPU"
DEFAULT_SLOTS = 8
_MOST_GROWN_SLOTS = 64
# A grown pool gets a slot for each so many tokens.
_TOKENS_PER_GROWN_SLOT = 2048
# llama.cpp walks over every cell to move a page or free a slot.
_MOST_GROWN_TOKENS = 1 << 20


def size(n_bytes: int) -> str:
    return f"{n_bytes / (1 << 30):,.1f} GiB" if n_bytes >= 10 << 30 else f"{n_bytes / (1 << 20):,.0f} MiB"


@dataclass(frozen=True)
class Usage:
    """Bytes on one device."""

    weights: int = 0
    # K, V and recurrent state.
    state: int = 0
    buffers: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.state + self.buffers

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(self.weights + other.weights, self.state + other.state, self.buffers + other.buffers)

    def __str__(self) -> str:
        parts = f"weights {size(self.weights)}, state {size(self.state)}, buffers {size(self.buffers)}"
        return f"{size(self.total)} ({parts})"


Needs = Mapping[str, Usage]


@dataclass(frozen=True)
class Sizing:
    """The settings that decide how much memory a model takes on each device."""

    # The cells of one context: of the whole pool, unless the engine is exact.
    context_tokens: int
    gpu_layers: int
    cpu_moe_layers: int = 0
    tensor_split: tuple[float, ...] = ()
    slots: int = DEFAULT_SLOTS


@dataclass(frozen=True)
class Freedom:
    """What the operator left open."""

    # None if the context's size was given.
    least_context_tokens: int | None = None
    layers: bool = False
    experts: bool = False
    split: bool = False
    slots: bool = False


@dataclass(frozen=True)
class Problem:
    """A model and a machine: what each sizing would need, and the room that there is."""

    needs: Callable[[Sizing], Needs]
    # The bytes that may be used, of HOST and of each GPU.
    room: Mapping[str, int]
    # In the order of a tensor split.
    gpus: Sequence[str]
    # With the output.
    layers: int
    has_experts: bool = False
    # --ctx is this many times a context's tokens.
    contexts: int = 1

    def over(self, sizing: Sizing, devices: Sequence[str]) -> list[str]:
        """Those of `devices` that lack the room for `sizing`."""
        needs = self.needs(sizing)
        return [name for name in devices if name in needs and needs[name].total > self.room[name]]


def _first(candidates: Sequence[Sizing], attempt: Callable[[Sizing], Sizing | None]) -> Sizing | None:
    """The result of the first attempt that succeeds. Each candidate must need less than the one before.

    An attempt is slow, so this tries the first candidate, which most often succeeds, and then bisects.
    """
    attempt = functools.cache(attempt)
    if found := attempt(candidates[0]):
        return found
    index = bisect.bisect_left(candidates, True, lo=1, key=lambda candidate: attempt(candidate) is not None)
    return attempt(candidates[index]) if index < len(candidates) else None


def _shorter(sizing: Sizing, freedom: Freedom) -> list[Sizing]:
    """The sizing, and then the same with fewer and fewer tokens."""
    least = min(freedom.least_context_tokens or sizing.context_tokens, sizing.context_tokens)
    sizes = [sizing.context_tokens]
    while sizes[-1] > least:
        sizes.append(max((sizes[-1] * 63 // 64) // PAGE_TOKENS * PAGE_TOKENS, least))
    return [replace(sizing, context_tokens=tokens) for tokens in sizes]


def _ladder(wanted: Sizing, freedom: Freedom, problem: Problem) -> list[Sizing]:
    """What to give up, in order. Experts leave the GPU before whole layers do, since a token uses few of them."""
    rungs = _shorter(wanted, freedom)
    if freedom.experts and problem.has_experts:
        rungs += [replace(rungs[-1], cpu_moe_layers=n) for n in range(wanted.cpu_moe_layers + 1, problem.layers)]
    if freedom.layers:
        rungs += [replace(rungs[-1], gpu_layers=n) for n in reversed(range(wanted.gpu_layers))]
    return rungs


def _fill(sizing: Sizing, problem: Problem) -> Sizing:
    """Splits the layers so that each GPU, from the last one back, takes all that it can. The first has the rest."""
    counts = [sizing.gpu_layers] + [0] * (len(problem.gpus) - 1)

    def moved(gpu: int, n: int) -> Sizing:
        return replace(sizing, tensor_split=(counts[0] - n, *counts[1:gpu], n, *counts[gpu + 1 :]))

    def overflows(gpu: int, n: int) -> bool:
        return bool(problem.over(moved(gpu, n), [problem.gpus[gpu]]))

    for gpu in reversed(range(1, len(counts))):
        counts[gpu] = bisect.bisect_left(range(1, counts[0] + 1), True, key=functools.partial(overflows, gpu))
        counts[0] -= counts[gpu]
    return replace(sizing, tensor_split=tuple(counts))


def _spread(sizing: Sizing, freedom: Freedom, problem: Problem) -> Sizing | None:
    """The sizing with a split under which every GPU has room."""
    if freedom.split and len(problem.gpus) > 1 and sizing.gpu_layers:
        sizing = _by_room(sizing, problem)
        if problem.over(sizing, problem.gpus):
            # Layers differ in size, above all where some have left their experts on the CPU.
            sizing = _fill(sizing, problem)
    return None if problem.over(sizing, problem.gpus) else sizing


def _by_room(sizing: Sizing, problem: Problem) -> Sizing:
    return replace(sizing, tensor_split=tuple(max(problem.room[gpu] >> 20, 1) for gpu in problem.gpus))


def _search(wanted: Sizing, freedom: Freedom, problem: Problem) -> Sizing | None:
    placed = _first(_ladder(wanted, freedom, problem), lambda rung: _spread(rung, freedom, problem))
    if placed is None:
        return None
    # The context takes back what the last layer to leave has freed, or gives way to the host's limit.
    sizes = _shorter(replace(placed, context_tokens=wanted.context_tokens), freedom)
    return _first(sizes, lambda sizing: None if problem.over(sizing, list(problem.room)) else sizing)


def changes(wanted: Sizing, chosen: Sizing, problem: Problem) -> str:
    """The flags that turn `wanted` into `chosen`. Empty if only llama.cpp's usual split sets them apart."""
    flags = []
    if chosen.context_tokens != wanted.context_tokens:
        flags.append(f"--ctx {chosen.context_tokens * problem.contexts}")
    if chosen.gpu_layers != wanted.gpu_layers:
        flags.append(f"--gpu-layers {chosen.gpu_layers}")
    if chosen.cpu_moe_layers != wanted.cpu_moe_layers:
        flags.append(f"--n-cpu-moe {chosen.cpu_moe_layers}")
    if chosen.tensor_split != (wanted.tensor_split or _by_room(wanted, problem).tensor_split) and chosen.tensor_split:
        flags.append(f"--tensor-split {','.join(f'{share:g}' for share in chosen.tensor_split)}")
    return " ".join(flags)


def _refusal(wanted: Sizing, freedom: Freedom, problem: Problem) -> TooLargeError:
    # The shortfall is that of the GPUs at their lightest, or else what is left for the host once they are full.
    rungs = _ladder(wanted, freedom, problem)
    placed = _first(rungs, lambda rung: _spread(rung, freedom, problem))
    least = _shorter(placed, freedom)[-1] if placed else rungs[-1]
    if not placed and freedom.split and len(problem.gpus) > 1:
        least = _by_room(least, problem)
    needs = problem.needs(least)
    short = "; ".join(
        f"{name} needs {needs[name]} and has room for {size(max(problem.room[name], 0))}"
        for name in problem.over(least, list(problem.room))
    )
    tokens = least.context_tokens * problem.contexts
    anywhere = replace(freedom, layers=True, experts=True, split=True)

    def remedies(*looser: Freedom) -> list[str]:
        fitting = (_search(wanted, other, problem) for other in looser if other != freedom)
        return list(dict.fromkeys(changes(wanted, sizing, problem) for sizing in fitting if sizing))

    shorter, both = (replace(other, least_context_tokens=PAGE_TOKENS) for other in (freedom, anywhere))
    if found := remedies(anywhere, shorter) or remedies(both):
        advice = f"It fits with {', or with '.join(found)}."
    else:
        advice = "No --ctx or --gpu-layers helps: use a smaller --model, fewer --slots or a lower --ubatch-size"
        advice += ", or leave less free with --fit-target." if problem.gpus else "."
    return TooLargeError(
        f"the model does not fit in memory with {tokens} tokens: {short}. {advice} To load it regardless: --fit off."
    )


def choose(wanted: Sizing, freedom: Freedom, problem: Problem) -> Sizing:
    """The sizing nearest to `wanted` that fits. If none does, raises TooLargeError with the flags that would help."""
    if chosen := _search(wanted, freedom, problem):
        return chosen
    raise _refusal(wanted, freedom, problem)


def grow(fitted: Sizing, freedom: Freedom, problem: Problem, trained_tokens: int) -> Sizing:
    """The largest pool and the most slots that the room allows, as far as the operator left them open.

    The pool stops where every slot could be as long as the model was trained for.
    """
    most_slots = _MOST_GROWN_SLOTS if freedom.slots else fitted.slots
    if freedom.least_context_tokens is None:
        most_tokens = fitted.context_tokens
    else:
        most_tokens = min(trained_tokens * most_slots, _MOST_GROWN_TOKENS) // problem.contexts
    largest = replace(fitted, context_tokens=max(most_tokens, fitted.context_tokens))
    rungs = []
    for rung in _shorter(largest, Freedom(fitted.context_tokens)):
        due = min(max(rung.context_tokens // min(_TOKENS_PER_GROWN_SLOT, trained_tokens), fitted.slots), most_slots)
        rungs.append(replace(rung, slots=due))
    # A recurrent state costs memory for each slot, so even the fitted pool may not carry all that it is due.
    rungs += [replace(fitted, slots=slots) for slots in reversed(range(fitted.slots, rungs[-1].slots))]
    return _first(rungs, lambda rung: None if problem.over(rung, list(problem.room)) else rung) or fitted
