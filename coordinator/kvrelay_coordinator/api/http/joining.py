"""Joins the deltas of an answer that is not streamed."""

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import invalid
from kvrelay_coordinator.requests.relay import Generation

# Such an answer waits in memory, and is then encoded in one go on the event loop.
MAX_UNSTREAMED_LOGPROBS = 1 << 18


async def join(generation: Generation, n_choices: int) -> list[pb.Delta]:
    """Reads a generation to its end, and gives one delta for each choice, which has all that its deltas had."""
    choices, n_logprobs = [pb.Delta() for _ in range(n_choices)], 0
    pieces: list[list[tuple[str, str, int]]] = [[] for _ in choices]
    async for response in generation:
        delta = response.delta
        # Merging appends to lists, and overwrites all else.
        choices[delta.choice].MergeFrom(delta)
        pieces[delta.choice].append((delta.text, delta.reasoning, delta.reasoning_tokens))
        n_logprobs += sum(1 + len(entry.top) for entry in (*delta.logprobs, *delta.prompt_logprobs))
        if n_logprobs > MAX_UNSTREAMED_LOGPROBS:
            raise invalid("logprobs", f"gives over {MAX_UNSTREAMED_LOGPROBS} values: stream, or ask for fewer")
    for choice, its_pieces in zip(choices, pieces, strict=True):
        texts, reasonings, counts = zip(*its_pieces, strict=True)
        choice.text, choice.reasoning, choice.reasoning_tokens = "".join(texts), "".join(reasonings), sum(counts)
    return choices
