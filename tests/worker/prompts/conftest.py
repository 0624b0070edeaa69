"""Small vocabularies in which the same markers are control tokens, user-defined tokens or plain text."""

import functools
import tarfile
from pathlib import Path

import gguf
import llama_cpp
import pytest

from kvrelay_chaos import tiny_models
from kvrelay_worker.engine import library
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.engine.weights import Weights
from llama_source import source_archive

MARKERS = (
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
)


@pytest.fixture(scope="session")
def vocabulary(tiny):
    weights = Weights([tiny()])
    yield weights.vocabulary
    weights.close()


@pytest.fixture(scope="session")
def vocabulary_in():
    """vocabulary_in(path) is the vocabulary of a GGUF file that may have no tensors."""
    models = []

    @functools.cache
    def load(path):
        library.start()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        models.append(llama_cpp.llama_model_load_from_file(bytes(path), params))
        return Vocabulary(models[-1])

    yield load
    for model in models:
        llama_cpp.llama_model_free(model)


@pytest.fixture(scope="session")
def vocabulary_with(tmp_path_factory, vocabulary_in):
    """vocabulary_with("control") has the tiny models' tokens, MARKERS of that kind, and `words` as ordinary tokens."""
    kinds = gguf.TokenType

    @functools.cache
    def load(kind, words=(), name="test", space_prefix=False):
        tokens = dict.fromkeys(tiny_models.CONTROL, kinds.CONTROL) | {"<unk>": kinds.UNKNOWN}
        tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
        tokens |= dict.fromkeys(("\u2581", *words), kinds.NORMAL) | {"<|endoftext|>": kinds.CONTROL}
        if kind != "text":
            tokens |= dict.fromkeys(MARKERS, {"control": kinds.CONTROL, "user": kinds.USER_DEFINED}[kind])
        path = tmp_path_factory.mktemp("vocabulary") / "vocabulary.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_name(name)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(tokens))
        writer.add_token_types(list(tokens.values()))
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_add_space_prefix(space_prefix)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return vocabulary_in(path)

    return load


@pytest.fixture(params=["text", "user", "control"])
def marked(request, vocabulary_with):
    return vocabulary_with(request.param)


@pytest.fixture(scope="session")
def pinned_source(tmp_path_factory):
    """A folder with the pinned llama.cpp's chat templates (*.jinja) and vocabularies (ggml-vocab-*.gguf)."""
    folder = tmp_path_factory.mktemp("llama")
    with tarfile.open(source_archive(folder)) as files:
        for member in files:
            path = Path(member.name)
            if path.match("llama.cpp/models/templates/*.jinja") or path.match("llama.cpp/models/ggml-vocab-*.gguf"):
                (folder / path.name).write_bytes(files.extractfile(member).read())
    return folder
