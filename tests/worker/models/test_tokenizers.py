"""llama.cpp on a converted file must tokenize as the model's own tokenizer library does."""

import itertools
import json
import pydoc

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer

from kvrelay_worker.models import resolve
from worker.models import sources, upstream

TEXT = "There's nothing  in   the other ring; I'LL pay $1234567.89!\r\n\n\t é 你好 🦙 f(a)//\n/c camelCase , 42  "
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = {byte: chr(byte) for byte in PRINTABLE}
ALPHABET |= {byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split(regex, behavior="Isolated", invert=False):
    step = {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}
    return sequence(step, BYTE_LEVEL | {"use_regex": False})


def with_tokenizer(folder, pieces, merges, model, **stages):
    sources.write(folder, vocab_size=512)
    (folder / "tokenizer.model").unlink()
    (folder / "tokenizer_config.json").unlink()
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges} | model
    sources.edit_json(folder / "tokenizer.json", version="1.0", model=model, **({"added_tokens": []} | stages))
    return folder


def byte_level(folder, pre_tokenizer, ignore_merges=False, **stages):
    # Every pair of neighbours in TEXT can merge, so a split in the wrong place shows in the ids.
    merges = list(dict.fromkeys(itertools.pairwise(ALPHABET[byte] for byte in TEXT.encode())))
    # No merge leads to this word: only `ignore_merges` finds it.
    pieces = [*ALPHABET.values(), *(a + b for a, b in merges), "Ġnothing"]
    return with_tokenizer(
        folder, pieces, merges, {"ignore_merges": ignore_merges}, pre_tokenizer=pre_tokenizer, **stages
    )


def converted(folder):
    return upstream.loaded(*resolve(str(folder)).paths)


def assert_same_ids(folder, text=TEXT):
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids
    with converted(folder) as weights:
        vocabulary = weights.vocabulary
        assert [vocabulary.bos] * vocabulary.wants_bos + vocabulary.tokenize(text, parse_special=True) == list(expected)


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges"),
    [
        pytest.param(BYTE_LEVEL, False, id="gpt2"),
        pytest.param(sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), False, id="smollm"),
        pytest.param(split(LLAMA3), True, id="llama3"),
        pytest.param(split(LLAMA3, "Removed", invert=True), False, id="dbrx"),
        pytest.param(split(LLAMA3.replace("{1,3}", "")), False, id="qwen2"),
        pytest.param(split(TEKKEN), True, id="tekken"),
    ],
)
def test_byte_level(tmp_path, pre_tokenizer, ignore_merges):
    folder = byte_level(tmp_path / "m", pre_tokenizer, ignore_merges)
    assert_same_ids(folder)
    with converted(folder) as weights:
        assert weights.vocabulary.detokenize(weights.vocabulary.tokenize(TEXT, parse_special=False)) == TEXT


def test_added_tokens_and_a_post_processor_that_adds_bos(tmp_path):
    folder = byte_level(tmp_path / "m", split(LLAMA3), True)
    first = len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [("<begin>", True), ("<|unflagged|>", False), ("<think>", False)]
    single = [{"SpecialToken": {"id": "<begin>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<begin>": {"id": "<begin>", "ids": [first], "tokens": ["<begin>"]}}
    pair = [*single, single[0], {"Sequence": {"id": "B", "type_id": 0}}]
    template = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    sources.edit_json(
        folder / "tokenizer.json",
        added_tokens=[flags | {"id": first + i, "content": text, "special": s} for i, (text, s) in enumerate(added)],
        post_processor={"type": "Sequence", "processors": [BYTE_LEVEL, template]},
    )
    sources.edit_json(folder / "special_tokens_map.json", bos_token="<begin>")
    assert_same_ids(folder, "a<think>the<|unflagged|> ring")
    with converted(folder) as weights:
        assert weights.vocabulary.control & {first, first + 1, first + 2} == {first, first + 1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pre_tokenizer": split(LLAMA3.replace("{1,3}", "{1,2}"))}, "{1,2}"),
        ({"pre_tokenizer": split(LLAMA3, "MergedWithNext")}, "MergedWithNext"),
        ({"pre_tokenizer": sequence({"type": "Punctuation"}, BYTE_LEVEL)}, "Punctuation"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, '"add_prefix_space": true'),
        ({"pre_tokenizer": BYTE_LEVEL, "ignore_merges": True}, "ignore_merges=True"),
        ({"pre_tokenizer": BYTE_LEVEL, "normalizer": {"type": "Lowercase"}}, "Lowercase normalizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "no tokens for bytes"),
    ],
)
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, refusal, options, expected):
    assert expected in refusal(byte_level(tmp_path / "m", **options))


def trained(folder, **options):
    sources.write(folder, vocab_size=512)
    (folder / "tokenizer_config.json").unlink()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "hard_vocab_limit": False} | options
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(pydoc.render_doc(json).splitlines()[:200]),
            model_writer=file,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    return folder


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece(tmp_path, space_prefix):
    folder = trained(tmp_path / "m", add_dummy_prefix=space_prefix)
    with converted(folder) as weights:
        ids = weights.vocabulary.tokenize(TEXT, parse_special=True)
    assert ids == SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(TEXT)


def test_sentencepiece_models_that_llama_cpp_would_misread_are_refused(tmp_path, refusal):
    assert "not BPE" in refusal(trained(tmp_path / "unigram", model_type="unigram"))
    assert "no tokens for bytes" in refusal(trained(tmp_path / "no-bytes", byte_fallback=False))


REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}


@pytest.mark.parametrize(
    "stages",
    [
        {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}},
        {"normalizer": REPLACE},
        {"pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
        {"pre_tokenizer": METASPACE | {"prepend_scheme": "never"}},
    ],
)
def test_sentencepiece_kept_only_as_json(tmp_path, stages):
    merges = [" ".join(pair) for pair in sources.MERGES]
    assert_same_ids(with_tokenizer(tmp_path / "m", sources.PIECES, merges, {"byte_fallback": True}, **stages))


def test_every_end_token_of_the_generation_config_ends_an_answer(tmp_path):
    folder = sources.write(tmp_path / "m")
    sources.edit_json(folder / "generation_config.json", eos_token_id=[2, sources.TOOL])
    with converted(folder) as weights:
        assert weights.vocabulary.eos == 2
        assert sources.TOOL in weights.vocabulary.ends


def test_where_the_chat_template_comes_from(tmp_path):
    folder = sources.write(tmp_path / "m")

    def template(name="tokenizer.chat_template"):
        with converted(folder) as weights:
            return weights.metadata(name)

    assert template() == sources.TEMPLATE
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    sources.edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert (template(), template("tokenizer.chat_template.tool_use")) == ("named", "tools")
    sources.edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert template() is None
    sources.edit_json(folder / "chat_template.json", chat_template="json")
    assert template() == "json"
    (folder / "chat_template.jinja").write_text("jinja")
    assert template() == "jinja"
