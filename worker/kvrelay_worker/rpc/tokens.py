"""Tokens as the protocol carries them."""

from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.scheduler.jobs import Sampled


def spelled_token(vocabulary: Vocabulary, token: int, *, end: bool) -> wpb.Token:
    return wpb.Token(id=token, piece=vocabulary.piece(token), control=token in vocabulary.control, end=end)


def token_logprobs(vocabulary: Vocabulary, logprobs: Sequence[tuple[int, float]]) -> pb.TokenLogprobs:
    """`logprobs` has the chosen token's id and logprob, and then the alternatives'."""
    chosen, *top = (
        pb.Logprob(token=token, piece=vocabulary.piece(token), logprob=value, control=token in vocabulary.control)
        for token, value in logprobs
    )
    return pb.TokenLogprobs(chosen=chosen, top=top)


def sampled_token(vocabulary: Vocabulary, sampled: Sampled, now_s: float) -> wpb.Token:
    pick = sampled.pick
    token = spelled_token(vocabulary, pick.token, end=sampled.end)
    if sampled.release_s > now_s:
        token.hold_s = sampled.release_s - now_s
    if sampled.drafted or sampled.accepted:
        token.drafted, token.accepted = sampled.drafted, sampled.accepted
    if pick.logprobs:
        token.logprobs.CopyFrom(token_logprobs(vocabulary, pick.logprobs))
    if pick.mirostat_mu is not None:
        token.mirostat_mu = pick.mirostat_mu
    return token
