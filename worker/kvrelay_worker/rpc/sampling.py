"""Makes the sampler of one attempt, in the state in which the tokens of earlier attempts left it."""

import asyncio
import functools

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.budget import ReasoningBudget
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.sampler import Sampler
from kvrelay_worker.engine.vocabulary import Vocabulary


async def open_sampler(
    vocabulary: Vocabulary, grammars: Grammars, opening: wpb.DecodeOpen, *, exact: bool = False
) -> Sampler:
    """The sampler for a Decode call. Whatever is slow to build is built off the event loop."""
    matcher = await asyncio.to_thread(grammars.matcher, opening.grammar, opening.accepted) if opening.grammar else None
    budget = None
    if opening.HasField("reasoning_limit"):
        budget = await asyncio.to_thread(ReasoningBudget, vocabulary, opening.reasoning_limit, opening.accepted)
    make = functools.partial(
        Sampler,
        vocabulary,
        opening.sampling,
        opening.choice,
        opening.prompt_tail,
        opening.accepted,
        matcher,
        budget,
        exact=exact,
        mirostat_mu=opening.mirostat_mu if opening.HasField("mirostat_mu") else None,
    )
    return await asyncio.to_thread(make) if opening.sampling.dry_multiplier else make()
