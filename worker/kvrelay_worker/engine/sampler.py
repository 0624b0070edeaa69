"""Picks tokens from rows of logits.

A pick depends only on the row, the tokens so far, the seed and the index (and, with Mirostat, on the number that came
with the last pick). So any worker can go on from any token.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import active_samplers, needs_full_sampling, value_of
from kvrelay_worker.engine.breakers import sequence_breakers
from kvrelay_worker.engine.budget import ReasoningBudget
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.sampling import filters
from kvrelay_worker.engine.sampling.candidates import Candidates
from kvrelay_worker.engine.sampling.dice import Dice
from kvrelay_worker.engine.sampling.exact import ExactDraw
from kvrelay_worker.engine.sampling.mirostat import Mirostat
from kvrelay_worker.engine.sampling.penalties import Dry, Penalties
from kvrelay_worker.engine.sampling.rows import is_finite as is_finite
from kvrelay_worker.engine.sampling.rows import log_softmax as log_softmax
from kvrelay_worker.engine.sampling.rows import top_logprobs as top_logprobs
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.errors import EngineError

_BAN_BIAS = -100.0
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
# These never drop or pass the likeliest token.
_KEEP_THE_BEST = frozenset(["top_n_sigma", "top_k", "top_p", "min_p", "temperature"])

Step = Callable[[Candidates], None]


class NonFiniteLogitsError(EngineError):
    """A row holds NaN or infinity."""


class Constraint(Protocol):
    def mask(self, logits: Logits) -> None: ...

    def accept(self, token: int) -> None: ...


class Pick(NamedTuple):
    token: int
    # The token's own (id, logprob) and then the most likely ones. Empty unless asked for.
    logprobs: list[tuple[int, float]]
    mirostat_mu: float | None = None


class Sampler:
    """Picks the tokens of one answer. One thread at a time may use it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: pb.Sampling,
        choice: int,
        prompt: Sequence[int],
        accepted: Sequence[int],
        constraint: Constraint | None = None,
        budget: ReasoningBudget | None = None,
        *,
        exact: bool = False,
        mirostat_mu: float | None = None,
    ) -> None:
        """`constraint` and `budget` have already accepted the tokens in `accepted`. With DRY this call is slow."""
        self._settings, self._constraint, self._budget = settings, constraint, budget
        self._dice = Dice(settings.seed, choice, len(accepted))
        vocabulary.check(list(settings.logit_bias), "logit_bias")
        vocabulary.check(settings.stop_token_ids, "stop_token_ids")
        # The tokens that end the answer.
        self.ends = vocabulary.ends.union(settings.stop_token_ids)
        bias = {token: -np.inf if value <= _BAN_BIAS else value for token, value in settings.logit_bias.items()}
        # A finished grammar allows nothing but an end token.
        ignored = vocabulary.ends if settings.ignore_eos and constraint is None else frozenset()
        bias |= dict.fromkeys(vocabulary.suppressed | ignored, -np.inf)
        self._bias_ids = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)

        names = active_samplers(settings)
        self._penalties: dict[str, Penalties | Dry] = {}
        if "penalties" in names:
            self._penalties["penalties"] = Penalties(settings, prompt, accepted)
        if "dry" in names:
            texts = tuple(filter(None, settings.dry_sequence_breakers or _DEFAULT_BREAKERS))
            self._penalties["dry"] = Dry(settings, sequence_breakers(vocabulary, texts), [*prompt, *accepted])
        self._mirostat = self._exact_draw = None
        if settings.mirostat:
            tau, eta = value_of(settings, "mirostat_tau"), value_of(settings, "mirostat_eta")
            self._mirostat = Mirostat(settings.mirostat, tau, eta, vocabulary.size, mirostat_mu)
        self._steps: list[Step]
        if self._is_greedy(names):
            self._steps = [*(self._penalties[name] for name in names if name in self._penalties), _keep_best]
        elif exact and not needs_full_sampling(settings):
            self._steps, self._exact_draw = [*self._penalties.values()], ExactDraw(settings, vocabulary.size)
        else:
            self._steps = list(map(self._step, names))

    def _is_greedy(self, names: list[str]) -> bool:
        """Whether the samplers come to the penalties and then the likeliest token, so that filters can be skipped."""
        settings, rest = self._settings, names
        while rest and rest[0] in self._penalties:
            rest = rest[1:]
        cold = value_of(settings, "temperature") < filters.GREEDY_TEMPERATURE and settings.dynatemp_range <= 0
        leaves_one = ("temperature" in rest and cold) or ("top_k" in rest and settings.top_k == 1)
        return leaves_one and _KEEP_THE_BEST.issuperset(rest)

    def _step(self, name: str) -> Step:
        if name in self._penalties:
            return self._penalties[name]
        value, fewest = functools.partial(value_of, self._settings), self._settings.min_keep
        if name == "temperature" and value("dynatemp_range") > 0 and not self._mirostat:
            shape = {"spread": value("dynatemp_range"), "exponent": value("dynatemp_exponent")}
            return functools.partial(filters.dynamic_temperature, value=value("temperature"), **shape)
        steps: dict[str, Step] = {
            "top_n_sigma": functools.partial(filters.top_n_sigma, n=value("top_n_sigma")),
            "top_k": functools.partial(filters.top_k, k=value("top_k")),
            "typ_p": functools.partial(filters.typical, p=value("typical_p"), fewest=fewest),
            "top_p": functools.partial(filters.top_p, p=value("top_p"), fewest=fewest),
            "min_p": functools.partial(filters.min_p, p=value("min_p"), fewest=fewest),
            "xtc": functools.partial(
                filters.exclude_top_choices,
                dice=self._dice,
                chance=value("xtc_probability"),
                threshold=value("xtc_threshold"),
                fewest=fewest,
            ),
            "temperature": functools.partial(filters.temperature, value=value("temperature")),
        }
        return steps[name]

    def sample(self, row: Logits) -> int:
        return self.pick(row).token

    def pick(self, row: Logits, logprobs: int | None = None) -> Pick:
        """The next token, with that many alternatives. It leaves `row` as it is.

        Raises NonFiniteLogitsError, with nothing changed, or InvalidRequestError if no token is allowed.
        """
        if not is_finite(row):
            raise NonFiniteLogitsError("the model gave non-finite logits")
        candidates, index = self._draw(row)
        token = candidates.token(index)
        if logprobs is None:
            reported = []
        elif self._settings.post_sampling_probs:
            final = top_logprobs(candidates.logits, index, logprobs)
            reported = [(candidates.token(at), value) for at, value in final if np.exp(np.float32(value)) > 0]
        else:
            reported = top_logprobs(row, token, logprobs)
        self._dice.index += 1
        for follower in (*self._penalties.values(), self._constraint, self._budget):
            if follower:
                follower.accept(token)
        return Pick(token, reported, self._mirostat.mu if self._mirostat else None)

    def _draw(self, row: Logits) -> tuple[Candidates, int]:
        """The candidates that the samplers leave, and the index of the one that is drawn."""
        forced = self._forced(row)
        allowed = self._allowed(row) if forced is None else forced
        candidates = Candidates(allowed, owned=allowed is not row)
        for step in self._steps:
            if len(candidates) > 1 and (forced is None or step not in self._penalties.values()):
                step(candidates)
        if self._exact_draw:
            return candidates, self._exact_draw(candidates.logits, self._dice.token_seed())
        if self._mirostat:
            self._mirostat.narrow(candidates)
        index = candidates.draw(self._dice.fraction()) if len(candidates) > 1 else 0
        if self._mirostat:
            self._mirostat.learn(candidates, index)
        return candidates, index

    def _forced(self, original: Logits) -> Logits | None:
        """The row with only what a spent budget allows. That overrules biases and penalties, but not a grammar."""
        if not self._budget or not (choices := list(self._budget.choices())):
            return None
        row = np.full_like(original, -np.inf)
        row[choices] = original[choices]
        if self._constraint:
            self._constraint.mask(row)
        return row if row.max() > -np.inf else None

    def _allowed(self, original: Logits) -> Logits:
        """The row with the biases, the constraint and `min_tokens` applied: a copy, if there are any."""
        too_early = self._dice.index < self._settings.min_tokens
        if not (len(self._bias) or self._constraint or too_early):
            return original
        row = original.copy()
        row[self._bias_ids] += self._bias
        if self._constraint:
            self._constraint.mask(row)
        if (self._constraint or len(self._bias) == len(row)) and row.max() == -np.inf:
            raise InvalidRequestError("logit_bias and the constraint together allow no token")
        if too_early:
            ends = list(self.ends)
            before, row[ends] = row[ends], -np.inf
            if row.max() == -np.inf:  # a finished grammar ends the answer all the same
                row[ends] = before
        return row


def _keep_best(candidates: Candidates) -> None:
    candidates.keep_highest(1)
