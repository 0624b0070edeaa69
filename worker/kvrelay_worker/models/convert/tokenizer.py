"""A source model's tokenizer as GGUF metadata: the vocabulary, the special tokens and the chat templates."""

import re
from dataclasses import dataclass
from typing import Any

import gguf
from gguf import TokenType
from google.protobuf.message import DecodeError

from kvrelay_worker.models.convert import pretokenizers, sentencepiece
from kvrelay_worker.models.convert.source import SourceModel

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Some models leave such markers unflagged. As control tokens, a user's text cannot spell them.
_MARKER = re.compile(r"<[|｜].*[|｜]>|<pad>|<mask>|<unused\d*>")
_SPACE = "▁"


@dataclass(frozen=True)
class _Token:
    text: str
    kind: TokenType = TokenType.NORMAL
    score: float = 0.0


def write_metadata(source: SourceModel, n_vocab: int, writer: gguf.GGUFWriter) -> None:
    tokenizer = source.read_json("tokenizer.json")
    settings = source.read_json("tokenizer_config.json")
    byte_level = pretokenizers.is_byte_level(tokenizer)
    if byte_level:
        tokens = _byte_level(source, tokenizer, writer)
    else:
        tokens = _sentencepiece(source, tokenizer, settings, writer)
    tokens |= _added_tokens(source, tokenizer, settings, tokens)

    # The embedding decides the size: it may be padded, or lack a token that was added after training.
    listed = [tokens.get(i) or _Token(f"[PAD{i}]", TokenType.UNUSED, -10_000.0) for i in range(n_vocab)]
    if any(i >= n_vocab and token.kind == TokenType.NORMAL for i, token in tokens.items()):
        raise source.damaged(f"the tokenizer has more tokens than the model's {n_vocab}")
    ids = {token.text: i for i, token in enumerate(listed)}
    if len(ids) != n_vocab:
        raise source.unsupported("a tokenizer with two ids for one token")
    writer.add_token_list([token.text for token in listed])
    writer.add_token_types([int(token.kind) for token in listed])
    if not byte_level:
        writer.add_token_scores([token.score for token in listed])
    # For some pre-tokenizers, llama.cpp would otherwise drop the space before punctuation when it detokenizes.
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    _write_special_tokens(source, tokenizer, settings, ids, writer)
    _write_chat_templates(source, settings, writer)


def _merges(tokenizer: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]


def _byte_level(source: SourceModel, tokenizer: dict[str, Any], writer: gguf.GGUFWriter) -> dict[int, _Token]:
    if tokenizer["model"].get("type", "BPE") != "BPE":
        raise source.unsupported(f"a byte-level {tokenizer['model']['type']} tokenizer")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizers.identify(source, tokenizer))
    writer.add_token_merges([" ".join(pair) for pair in _merges(tokenizer)])
    return {i: _Token(text) for text, i in tokenizer["model"]["vocab"].items()}


def _sentencepiece(
    source: SourceModel, tokenizer: dict[str, Any], settings: dict[str, Any], writer: gguf.GGUFWriter
) -> dict[int, _Token]:
    if "tokenizer.model" in source.filenames:
        tokens, space_prefix = _from_sentencepiece_model(source)
    elif not tokenizer:
        raise source.damaged("it has neither tokenizer.json nor tokenizer.model")
    elif tokenizer["model"].get("type") == "BPE" and tokenizer["model"].get("byte_fallback"):
        tokens, space_prefix = _from_merges(source, tokenizer)
    else:
        raise source.unsupported(f"a {tokenizer['model'].get('type')} tokenizer with no tokens for bytes")
    # llama.cpp throws on a character that it can spell neither whole nor in bytes.
    if sum(token.kind == TokenType.BYTE for token in tokens.values()) < 256:
        raise source.unsupported("a SentencePiece tokenizer with no tokens for bytes")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    stated = settings.get("add_prefix_space")
    writer.add_add_space_prefix(stated if isinstance(stated, bool) else space_prefix)
    return tokens


def _from_sentencepiece_model(source: SourceModel) -> tuple[dict[int, _Token], bool]:
    try:
        model = sentencepiece.parse(source.path("tokenizer.model").read_bytes())
    except DecodeError as error:
        raise source.damaged("tokenizer.model is not a SentencePiece model") from error
    # Protobuf takes much that is no message at all for one with only unknown fields.
    if not model.pieces:
        raise source.damaged("tokenizer.model is not a SentencePiece model")
    if model.trainer.algorithm != sentencepiece.BPE:
        raise source.unsupported("a SentencePiece tokenizer that is not BPE")
    # GGUF numbers the kinds of token as SentencePiece does.
    tokens = {i: _Token(piece.text, TokenType(piece.kind), piece.score) for i, piece in enumerate(model.pieces)}
    return tokens, model.normalizer.space_prefix


def _from_merges(source: SourceModel, tokenizer: dict[str, Any]) -> tuple[dict[int, _Token], bool]:
    """A SentencePiece vocabulary kept only as tokenizer.json. llama.cpp merges by score, so rank becomes score."""
    space_prefix = False
    for step in pretokenizers.steps(tokenizer.get("normalizer")) + pretokenizers.steps(tokenizer.get("pre_tokenizer")):
        if step["type"] == "Metaspace":
            space_prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif step == {"type": "Prepend", "prepend": _SPACE}:
            space_prefix = True
        elif step != {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}:
            raise source.unsupported(f"a SentencePiece tokenizer with a {step['type']} step")
    merges = _merges(tokenizer)
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    tokens = {}
    for text, i in tokenizer["model"]["vocab"].items():
        kind = TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL
        tokens[i] = _Token(text, kind, -float(ranks.get(text, len(merges))))
    return tokens, space_prefix


def _added_tokens(
    source: SourceModel, tokenizer: dict[str, Any], settings: dict[str, Any], base: dict[int, _Token]
) -> dict[int, _Token]:
    entries = {i: {"content": text} for text, i in source.read_json("added_tokens.json").items()}
    entries |= {entry["id"]: entry for entry in tokenizer.get("added_tokens") or ()}
    entries |= {int(i): entry for i, entry in (settings.get("added_tokens_decoder") or {}).items()}
    added = {}
    for i, entry in entries.items():
        text = entry["content"]
        if entry.get("special") or _MARKER.fullmatch(text):
            added[i] = _Token(text, TokenType.CONTROL, -1000.0)
        elif not (i in base and base[i].kind == TokenType.BYTE):
            # llama.cpp looks for these in the raw text, before spaces are escaped.
            added[i] = _Token(text.replace(_SPACE, " "), TokenType.USER_DEFINED, -1000.0)
    return added


def _write_special_tokens(
    source: SourceModel,
    tokenizer: dict[str, Any],
    settings: dict[str, Any],
    ids: dict[str, int],
    writer: gguf.GGUFWriter,
) -> None:
    config = source.read_json("config.json")
    named = source.read_json("special_tokens_map.json") | {key: value for key, value in settings.items() if value}

    def valid(value: Any) -> list[int]:
        return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and 0 <= i < len(ids)]

    def candidates(role: str) -> list[int]:
        entry = named.get(f"{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        return valid(ids.get(text or "")) + valid(config.get(f"{role}_token_id"))

    starts = candidates("bos")
    ends = candidates("eos") + valid(source.read_json("generation_config.json").get("eos_token_id"))
    if starts:
        writer.add_bos_token_id(starts[0])
    if unknown := candidates("unk"):
        writer.add_unk_token_id(unknown[0])
    if padding := candidates("pad"):
        writer.add_pad_token_id(padding[0])
    # A chat model may stop on several tokens; GGUF has three places for them.
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(places, dict.fromkeys(ends), strict=False):
        add(token)

    # Always written, since llama.cpp would otherwise guess from the kind of tokenizer.
    wants_bos = settings.get("add_bos_token")
    if not isinstance(wants_bos, bool):
        wants_bos = not tokenizer or any(
            step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]
            for step in pretokenizers.steps(tokenizer.get("post_processor"))
        )
    writer.add_add_bos_token(wants_bos and bool(starts))
    writer.add_add_eos_token(bool(settings.get("add_eos_token")) and bool(ends))


def _write_chat_templates(source: SourceModel, settings: dict[str, Any], writer: gguf.GGUFWriter) -> None:
    stated: str | list[dict[str, str]]
    if "chat_template.jinja" in source.filenames:
        stated = source.path("chat_template.jinja").read_text(encoding="utf-8")
    else:
        stated = settings.get("chat_template") or source.read_json("chat_template.json").get("chat_template") or []
    entries = [{"name": "default", "template": stated}] if isinstance(stated, str) else stated
    templates = {re.sub(r"[^A-Za-z0-9]", "_", entry["name"]): entry["template"] for entry in entries}
    if default := templates.pop("default", None):
        writer.add_chat_template(default)
    # Given a list, add_chat_template orders the names by their hashes, which differ from process to process.
    for name in sorted(templates):
        writer.add_string(gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), templates[name])
    if templates:
        writer.add_array(gguf.Keys.Tokenizer.CHAT_TEMPLATES, sorted(templates))
