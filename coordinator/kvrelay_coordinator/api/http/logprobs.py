"""How the APIs spell log probabilities."""

import math
from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http.fields import Json

# JSON has no infinity. This is what OpenAI writes for a token that cannot occur.
_LEAST_LOGPROB = -9999.0


def value(logprob: pb.Logprob) -> float:
    return logprob.logprob if logprob.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _token(logprob: pb.Logprob) -> Json:
    piece = logprob.piece
    return {
        "id": logprob.token,
        "token": piece.decode(errors="backslashreplace"),
        "bytes": [] if logprob.control else list(piece),
    }


def as_logprobs(entry: pb.TokenLogprobs) -> Json:
    """A token and its alternatives, as in a chat."""
    top = [_token(other) | {"logprob": value(other)} for other in entry.top]
    return _token(entry.chosen) | {"logprob": value(entry.chosen), "top_logprobs": top}


def as_probs(entry: pb.TokenLogprobs) -> Json:
    """A token and its alternatives, as llama-server gives them with `post_sampling_probs`."""
    top = [_token(other) | {"prob": math.exp(other.logprob)} for other in entry.top]
    return _token(entry.chosen) | {"prob": math.exp(entry.chosen.logprob), "top_probs": top}


def by_token_id(entry: pb.TokenLogprobs, n_top: int) -> Json:
    """A prompt's token and its alternatives, as in vLLM's `prompt_logprobs`. A rank past those is not known."""
    ranked: Sequence[tuple[int | None, pb.Logprob]] = [(None, entry.chosen), *enumerate(entry.top[:n_top], 1)]
    return {
        str(other.token): {"logprob": value(other), "rank": rank, "decoded_token": _token(other)["token"]}
        for rank, other in ranked
    }
