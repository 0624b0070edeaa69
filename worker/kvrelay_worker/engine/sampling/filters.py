"""The samplers that narrow or reshape a row's candidates, with the meanings that llama.cpp gives them."""

import math

import numpy as np

from kvrelay_worker.engine.sampling import rows
from kvrelay_worker.engine.sampling.candidates import Candidates
from kvrelay_worker.engine.sampling.dice import Dice

# Below this, logits divided by the temperature can overflow, and the result is greedy anyway.
GREEDY_TEMPERATURE = 1e-5


def top_k(candidates: Candidates, k: int) -> None:
    candidates.keep_highest(k)
    candidates.by_rank = True


def top_p(candidates: Candidates, p: float, fewest: int) -> None:
    """Keeps the likeliest tokens until their probabilities add up to `p`."""
    weights, total = candidates.weights()
    # The tokens below this weigh less than 1 - p even all together, so only the others need sorting.
    likely = np.flatnonzero(weights >= min((1 - p) * total / len(weights), 1))
    weights = weights[likely]
    descending = np.sort(weights)[::-1]
    count = min(int(descending.astype(np.float64).cumsum().searchsorted(p * total)) + 1, len(likely))
    if count >= fewest:
        candidates.keep(likely[rows.down_to(weights, descending[count - 1], count)])
    top_k(candidates, max(count, fewest))


def min_p(candidates: Candidates, p: float, fewest: int) -> None:
    """Keeps the tokens that are at least `p` times as likely as the likeliest."""
    kept = np.flatnonzero(candidates.logits >= candidates.logits.max() + math.log(p))
    if len(kept) >= fewest:
        candidates.keep(kept)
    else:
        candidates.keep_highest(fewest)


def typical(candidates: Candidates, p: float, fewest: int) -> None:
    """Keeps the tokens whose surprise is nearest to the entropy, until their probabilities add up to more than `p`."""
    candidates.drop_impossible()
    probabilities, surprises = candidates.surprises()
    distances = np.abs(surprises - (probabilities * surprises).sum())
    # A growing radius, so that the far tail of a large vocabulary is never sorted.
    radius, near = 1.0, np.flatnonzero(distances <= 1.0)
    while len(near) < len(distances) and (len(near) < fewest or probabilities[near].sum(dtype=np.float64) <= p):
        radius *= 2
        near = np.flatnonzero(distances <= radius) if radius < 128 else np.arange(len(distances))
    order = near[distances[near].argsort()]
    count = int(probabilities[order].cumsum(dtype=np.float64).searchsorted(p, side="right")) + 1
    candidates.keep(np.sort(order[: max(count, fewest)]))


def top_n_sigma(candidates: Candidates, n: float) -> None:
    """Keeps the logits within `n` standard deviations of the highest."""
    candidates.drop_impossible()
    logits = candidates.logits
    candidates.keep(np.flatnonzero(logits >= logits.max() - n * logits.std(dtype=np.float64)))


def exclude_top_choices(candidates: Candidates, dice: Dice, chance: float, threshold: float, fewest: int) -> None:
    """XTC: with that `chance`, drops all but the least likely of the tokens whose probability reaches `threshold`."""
    if dice.fraction(1) > chance:
        return
    candidates.drop_impossible()
    weights, total = candidates.weights()
    likely = np.flatnonzero(weights >= threshold * total)
    if len(likely) > 1 and len(candidates) - len(likely) + 1 >= fewest:
        kept = np.ones(len(candidates), bool)
        kept[np.delete(likely, candidates.logits[likely].argmin())] = False
        candidates.keep(np.flatnonzero(kept))


def temperature(candidates: Candidates, value: float) -> None:
    if value < GREEDY_TEMPERATURE:
        candidates.keep_highest(1)
    else:
        candidates.divide(value)


def dynamic_temperature(candidates: Candidates, value: float, spread: float, exponent: float) -> None:
    """A temperature within `spread` of `value`: the lowest for a certain token, and the highest if all are alike."""
    candidates.drop_impossible()
    if len(candidates) > 1:
        probabilities, surprises = candidates.surprises()
        evenness = min(float((probabilities * surprises).sum()) / math.log(len(candidates)), 1)
        lowest = max(value - spread, 0)
        temperature(candidates, lowest + (value + spread - lowest) * evenness ** max(exponent, 0))
