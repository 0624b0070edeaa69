"""Runs each shape of batch before a worker serves, and takes its first times.

A GPU's back end compiles or picks its kernels at the first use of a shape, which can take many seconds. Met in a
request, that would stall streams, look like a hang, and spoil the pace.
"""

import time
from collections.abc import Iterator

from kvrelay_common.pace import EFFICIENT_CHUNK
from kvrelay_common.pages import START
from kvrelay_worker.engine import remote
from kvrelay_worker.engine.context import Run
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.scheduler.pace import FirstTimes

# Up to here every size may have a kernel of its own.
_OWN_KERNEL_TOKENS = 8
# A CPU compiles nothing, so there a shape is left out if it would take longer than this.
_MOST_CPU_SHAPE_S = 0.05
_TIMED_STEPS = 3
# On a busy machine, a time this short may be mostly a wait for a core.
_STALL_S = 0.1


def _sizes(most: int) -> Iterator[int]:
    size = 2
    while size < most:
        yield size
        size = size + 1 if size < _OWN_KERNEL_TOKENS else 2 * size
    if most > 1:
        yield most


def _seconds(engine: Engine, runs: list[Run]) -> float:
    """The time of one batch, in the first context, which is emptied afterwards."""
    started_s = time.monotonic()
    engine.evaluate(runs)
    seconds = time.monotonic() - started_s
    engine.context.wipe(zero=False)
    return seconds


def _chunk_s(engine: Engine, count: int) -> float:
    return _seconds(engine, [Run(0, [0] * count, START, True)])


def warm_up(engine: Engine) -> FirstTimes:
    """Leaves every slot empty. Raises EngineError."""
    on_gpu = not all(map(remote.is_cpu, engine.weights.gpus))
    pass_tokens = min(engine.context.shape.micro_batch_tokens, engine.batch_tokens)
    _chunk_s(engine, 1)  # the first pass reads the weights from disk
    step_s = min(_chunk_s(engine, 1) for _ in range(_TIMED_STEPS))
    chunk_s = _chunk_s(engine, EFFICIENT_CHUNK)
    if chunk_s < _STALL_S:
        chunk_s = min(chunk_s, _chunk_s(engine, EFFICIENT_CHUNK))

    def is_worth_running(count: int) -> bool:
        return on_gpu or step_s + count * chunk_s / EFFICIENT_CHUNK <= _MOST_CPU_SHAPE_S

    for count in filter(is_worth_running, _sizes(engine.batch_tokens)):
        _chunk_s(engine, count)
    for streams in filter(is_worth_running, _sizes(1 if engine.exact else engine.slots)):
        _seconds(engine, [Run(slot, [0], START, True) for slot in range(streams)])

    pass_s = min(step_s, chunk_s / 2)
    if is_worth_running(pass_tokens) and pass_tokens > EFFICIENT_CHUNK:
        chunk_s, full_s = (min(_chunk_s(engine, count) for _ in range(2)) for count in (EFFICIENT_CHUNK, pass_tokens))
        token_s = (full_s - chunk_s) / (pass_tokens - EFFICIENT_CHUNK)
        # Noise must leave neither the pass nor the tokens at nothing.
        pass_s = min(max(chunk_s - EFFICIENT_CHUNK * token_s, 0.01 * chunk_s), 0.99 * chunk_s)
    return FirstTimes(step_s, (chunk_s - pass_s) / EFFICIENT_CHUNK, pass_s, pass_tokens)
