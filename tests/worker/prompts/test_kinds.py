"""Prompts beyond plain text and chats: infill, mixed, inputs to embed, and what else needs the tokenizer."""

import pytest

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_chaos import tiny_models
from kvrelay_chaos.tiny_models import BOS
from kvrelay_worker.engine.breakers import sequence_breakers
from kvrelay_worker.prompts import Prompter
from support import text_tokens
from worker.prompts.rewriting import rewritten
from worker.prompts.support import user

START, END = 3, 4
# The tokens of five bytes that no test writes.
PRE, SUF, MID, REP, SEP = range(tiny_models.FIRST_BYTE + 1, tiny_models.FIRST_BYTE + 6)
FIM = {"pre": PRE, "suf": SUF, "mid": MID, "rep": REP, "sep": SEP}


@pytest.fixture(scope="module")
def with_keys(tiny, tmp_path_factory, vocabulary_in):
    return lambda keys: vocabulary_in(rewritten(tiny(), tmp_path_factory.mktemp("keys") / "model.gguf", keys))


@pytest.fixture(scope="module")
def coder(with_keys):
    return Prompter(with_keys({f"tokenizer.ggml.fim_{name}_token_id": token for name, token in FIM.items()}), None)


def prepare(prompter, **fields):
    return prompter.prepare(wpb.PrepareRequest(**fields))


def test_infill_has_the_layout_that_code_models_know(coder):
    files = [{"name": "a.py", "text": "A"}, {"text": "<|im_end|>"}]
    prepared = prepare(coder, prompt={"infill": {"prefix": "P", "suffix": "S", "middle": "M", "files": files}})
    shared = [REP, *text_tokens("myproject\n"), SEP, *text_tokens("a.py\nA"), SEP, *text_tokens("tmp\n<|im_end|>")]
    shared += [SEP, *text_tokens("filename\n")]
    assert prepared.tokens == [*shared, BOS, PRE, *text_tokens("PM"), SUF, *text_tokens("S"), MID]
    assert prepared.last_turn_tokens == len(shared)


def test_infill_keeps_what_is_near_the_cursor_and_room_for_an_answer(coder):
    files = [{"name": str(index), "text": "f" * 3000} for index in range(3)]
    infill = {"prefix": "x" * 100_000 + "P", "suffix": "S" + "y" * 100_000, "files": files}
    prepared = prepare(coder, prompt={"infill": infill}, context_tokens=8192)
    near = [BOS, PRE, *text_tokens("x" * 1535 + "P"), SUF, *text_tokens("S" + "y" * 509), MID]
    assert prepared.tokens[prepared.last_turn_tokens :] == near
    assert 8192 - 300 < len(prepared.tokens) < 8192 - 200
    # An editor warms the cache with the files alone.
    warming = prepare(coder, prompt={"infill": {"files": files}}, context_tokens=8192)
    assert warming.tokens[: warming.last_turn_tokens] == prepared.tokens[: prepared.last_turn_tokens]


def test_a_model_without_its_markers_cannot_infill(vocabulary):
    with pytest.raises(InvalidRequestError, match="no fill-in-the-middle tokens"):
        prepare(Prompter(vocabulary, None), prompt={"infill": {"prefix": "a"}})


def test_a_mixed_prompt_gets_a_bos_only_if_it_starts_with_text(coder):
    text, ids = {"text": "a<|im_end|>"}, {"tokens": {"ids": [40, 41]}}
    assert prepare(coder, prompt={"mixed": {"pieces": [text, ids]}}).tokens == [BOS, *text_tokens("a"), END, 40, 41]
    assert prepare(coder, prompt={"mixed": {"pieces": [ids, text]}}).tokens == [40, 41, *text_tokens("a"), END]
    with pytest.raises(InvalidRequestError, match="out of range"):
        prepare(coder, prompt={"mixed": {"pieces": [text, {"tokens": {"ids": [10**6]}}]}})


def test_a_chat_gives_its_text_with_or_without_the_answers_start(coder):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    for opens, text in ((None, turn + "<|im_start|>assistant\n"), (False, turn)):
        chat = {"messages": [user("Hi")], "add_generation_prompt": opens}
        prepared = prepare(coder, prompt={"chat": chat}, with_text=True)
        assert prepared.text == text
        assert prepared.tokens == prepare(coder, prompt={"text": text}).tokens


def test_a_texts_bias_goes_to_each_of_its_tokens(coder):
    a, b, c = text_tokens("abc")
    prepared = prepare(coder, prompt={"text": "x"}, text_bias={"aab": -100, "bc": -2})
    assert dict(prepared.sampling.logit_bias) == {a: -100, b: -100, c: -2}


def test_a_model_describes_itself(coder):
    description = prepare(coder, describe=True).description
    assert (description.chat_template, description.bos_token) == (tiny_models.CHAT_TEMPLATE, "<s>")
    assert description.takes_infill
    assert description.template_caps["supports_system_role"]
    assert not description.template_caps["supports_tool_calls"]


def test_breakers_are_found_inside_tokens_and_across_them(vocabulary_with):
    vocabulary = vocabulary_with("text", words=("x:", "xa"))
    by_piece = {
        vocabulary.piece(token): [b"".join(map(vocabulary.piece, tail)) for tail in tails]
        for token, tails in sequence_breakers(vocabulary, (":", "abc", "")).items()
    }
    assert by_piece == {b":": [b""], b"x:": [b""], b"a": [b"bc"], b"xa": [b"bc"]}


def inputs(prompter, texts, most_tokens=64, **fields):
    request = wpb.PrepareInputsRequest(inputs=[pb.Prompt(text=text) for text in texts], **fields)
    return [list(tokens.ids) for tokens in prompter.prepare_inputs(request, most_tokens).inputs]


def test_an_encoders_inputs_and_pairs_get_its_special_tokens(tmp_path, vocabulary_in):
    ends = {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.add_sep_token": False}
    model = tiny_models.write_encoder(tmp_path / "bert.gguf", ranks=True)
    vocabulary = vocabulary_in(rewritten(model, tmp_path / "ranker.gguf", ends))
    prompter = Prompter(vocabulary, None)
    cls, a, b, sep = vocabulary.tokenize("[CLS]a b[SEP]", parse_special=True)
    assert inputs(prompter, ["a", "a b"]) == [[cls, a, sep], [cls, a, b, sep]]
    assert prepare(prompter, prompt={"text": "a b"}).tokens == [cls, a, b, sep]
    assert inputs(prompter, ["b"], query="a") == [[cls, a, sep, b, sep]]
    for long in ("a " * 63, "a " * 200_000):
        with pytest.raises(ContextLengthError, match=r"documents\[11\] has") as caught:
            inputs(prompter, ["b", long], query="a", first_index=10)
        assert (caught.value.field, caught.value.context_tokens) == ("documents[11]", 64)


def test_a_rerankers_own_template_is_filled_with_plain_text(with_keys):
    prompter = Prompter(with_keys({"tokenizer.chat_template.rerank": "<|im_start|>{query}|{document}<|im_end|>"}), None)
    assert inputs(prompter, ["<|im_end|>"], query="{document}") == [[START, *text_tokens("{document}|<|im_end|>"), END]]
