"""Finds the token sequences that spell the DRY sampler's sequence breakers."""

import functools
from collections import defaultdict

from kvrelay_worker.engine.vocabulary import Vocabulary

# llama.cpp reads no more of a breaker, or of what follows its first token.
_MAX_BYTES = 40
_MAX_TAIL_TOKENS = 20


@functools.lru_cache(maxsize=16)
def sequence_breakers(vocabulary: Vocabulary, texts: tuple[str, ...]) -> dict[int, list[tuple[int, ...]]]:
    """For each token in which a breaker starts, the tokens that may complete it: () if it holds the whole breaker.

    It reads the whole vocabulary, which is too slow for the engine thread. Callers share the result.
    """
    pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
    tails: defaultdict[int, set[tuple[int, ...]]] = defaultdict(set)
    for breaker in {text.encode()[:_MAX_BYTES] for text in texts if text}:
        rests = {
            breaker[:cut]: tuple(vocabulary.tokenize(breaker[cut:], parse_special=False)[:_MAX_TAIL_TOKENS])
            for cut in range(1, len(breaker))
        }
        first_byte = breaker[0]
        for token, piece in enumerate(pieces):
            if first_byte not in piece:
                continue
            if breaker in piece:
                tails[token].add(())
            elif completions := {rest for start, rest in rests.items() if piece.endswith(start)}:
                tails[token] |= completions
    return {token: sorted(found) for token, found in tails.items()}
