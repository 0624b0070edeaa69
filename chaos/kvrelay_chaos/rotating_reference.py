"""What a stream with a rotating window should see, worked out in one bare context."""

from collections.abc import Collection, Iterator, Sequence

from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.reference import Reference


def rotating_rows(
    reference: Reference, prompt: Sequence[int], answer: Sequence[int], size: int, keep: int, rebuilds: Collection[int]
) -> Iterator[Logits]:
    """Row i is what token i should be sampled from, if the window was built anew after each count in `rebuilds`."""
    held, dropped = 0, max((size - keep) // 4, 1)
    for index in range(len(answer)):
        if not index or index in rebuilds:
            tokens = [*prompt, *answer[:index]]
            del tokens[keep : max(len(tokens) - (size - keep), keep)]
            reference.clear()
            held = len(tokens)
            yield reference.prefill(tokens)
            continue
        if held == size:
            held -= dropped
            reference.forget(keep, dropped, held - keep)
        held += 1
        yield reference.step([answer[index - 1]])[0]
