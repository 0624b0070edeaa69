"""Gives the log probabilities of a prompt's own tokens, a few rows at a time, so that memory does not grow with it."""

from collections.abc import Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.context import Rows
from kvrelay_worker.engine.engine import Engine
from kvrelay_worker.engine.sampler import top_logprobs

# Of one chunk. Each takes the engine thread a few microseconds.
_MOST_ALTERNATIVES = 4096


class Scorer:
    """Scores one prompt, with `alternatives` for each token."""

    def __init__(self, engine: Engine, prompt: Sequence[int], alternatives: int) -> None:
        if min(prompt) < 0:
            raise InvalidRequestError("a prompt with an image has no log probabilities", field="prompt_logprobs")
        self._vocabulary, self._prompt, self._alternatives = engine.vocabulary, prompt, alternatives
        # The longest chunk that `score` takes.
        self.chunk_tokens = max(min(engine.scored_tokens, _MOST_ALTERNATIVES // (alternatives + 1)), 1)

    def score(self, start: int, rows: Rows) -> wpb.PromptLogprobs:
        """`rows` are the finite logits of the tokens from `start` on. Each scores the prompt's next token, if any."""
        scored = wpb.PromptLogprobs(start=start + 1 if start else 0)
        if not start:
            scored.tokens.add(chosen=self._logprob(self._prompt[0], 0.0))
        for row, token in zip(rows, self._prompt[start + 1 : start + 1 + len(rows)], strict=False):
            chosen, *top = (self._logprob(*entry) for entry in top_logprobs(row, token, self._alternatives))
            scored.tokens.add(chosen=chosen, top=top)
        return scored

    def _logprob(self, token: int, logprob: float) -> pb.Logprob:
        vocabulary = self._vocabulary
        return pb.Logprob(
            token=token, piece=vocabulary.piece(token), logprob=logprob, control=token in vocabulary.control
        )
