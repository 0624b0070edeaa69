"""Long text is tokenized in blocks to the very tokens of the whole, and judged by samples only when that is safe."""

import asyncio
import inspect
import random
from contextlib import closing

import pytest

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.helpers import Helpers
from kvrelay_worker.prompts import tokenizer
from kvrelay_worker.prompts.setup import prompter_maker
from kvrelay_worker.prompts.tokenizer import Tokenizer
from kvrelay_worker.rpc import preparing

WORDS = ("a", "b,", "ab", " ", "  ", "\n", "\n\n", "'s", "1234", "日本語。", "🙂", "<think>", "é", "->", "\t", " the")


def jumble(count):
    return "".join(random.Random(1).choices(WORDS, k=count))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tokenizer, "_BLOCK_CHARS", 128)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("space_prefix", [False, True])
def test_blocks_give_the_tokens_of_the_whole(vocabulary_with, space_prefix):
    vocabulary = vocabulary_with("user", words=("b,", "ab", "b,a", "a\u2581"), space_prefix=space_prefix)
    text = jumble(5000)
    assert Tokenizer(vocabulary).tokenize(text) == vocabulary.tokenize(text, parse_special=False)


def test_a_text_that_fits_is_never_refused_however_uneven(vocabulary_with):
    vocabulary = vocabulary_with("text", words=tuple("=" * 2**power for power in range(1, 8)))
    for seed in range(2):
        rng = random.Random(seed)
        text = "".join("🙂" * 300 if rng.random() < 0.05 else "=" * 1000 for _ in range(280))
        n_tokens = len(vocabulary.tokenize(text, parse_special=False))
        Tokenizer(vocabulary).refuse_far_above(n_tokens + 1, text.encode(), "prompt")
        with pytest.raises(ContextLengthError):
            Tokenizer(vocabulary).refuse_far_above(n_tokens // 20, text.encode(), "prompt")


@pytest.mark.optin
@pytest.mark.usefixtures("small_blocks")
def test_blocks_give_the_tokens_of_the_whole_with_every_pinned_vocabulary(pinned_source, vocabulary_in):
    text, paths = inspect.getsource(random) + jumble(10_000), sorted(pinned_source.glob("*.gguf"))
    assert len(paths) > 15
    for vocabulary, path in zip(map(vocabulary_in, paths), paths, strict=True):
        assert Tokenizer(vocabulary).tokenize(text) == vocabulary.tokenize(text, parse_special=False), path.name


@pytest.mark.optin
@pytest.mark.timeout(900)
def test_long_runs_get_their_tokens_with_every_pinned_vocabulary(pinned_source):
    async def refusals(helpers, name):
        found = []
        for character in ("a", "A", " ", "=", "\n", "1", "語"):
            request = wpb.PrepareRequest(prompt={"text": character * 30_000})
            try:
                await preparing._prepare(helpers, request, ())
            except InvalidRequestError as error:
                found.append((name, character, error.message))
        return found

    found = []
    with closing(Helpers(fork=False)) as helpers:
        for path in sorted(pinned_source.glob("*.gguf")):
            helpers.start_loading([path], prompter_maker(AnswerConfig()).load)
            helpers.finish_loading()
            found += asyncio.run(refusals(helpers, path.name))
    assert found == []
