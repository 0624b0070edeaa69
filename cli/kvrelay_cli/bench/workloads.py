"""Seeded requests. Every server gets the same ones, and no two prompts share a prefix unless that is the point."""

import random
from dataclasses import dataclass

from kvrelay_common.words import COMMON_WORDS


@dataclass(frozen=True)
class Shape:
    """The size of a load."""

    prompt_tokens: int = 768
    output_tokens: tuple[int, int] = (96, 160)
    clients: int = 4
    requests: int = 12


@dataclass(frozen=True)
class Ask:
    """One request."""

    prompt: str
    max_tokens: int


def words(rng: random.Random, count: int) -> str:
    """A text of about `count` tokens."""
    return "".join(f" {word}" for word in rng.choices(COMMON_WORDS, k=count))


def asks(shape: Shape, seed: str) -> list[Ask]:
    """The requests of one run."""
    rng = random.Random(seed)
    return [Ask(words(rng, shape.prompt_tokens), rng.randint(*shape.output_tokens)) for _ in range(shape.requests)]


def pauses_s(count: int, rate: float, seed: str) -> list[float]:
    """The pause before each Poisson arrival, scaled to the exact rate, which a few draws would miss by far."""
    rng = random.Random(seed)
    draws = [rng.expovariate(1) for _ in range(count)]
    return [draw * count / sum(draws) / rate for draw in draws]
