"""Prompts that no chat template writes: text, token ids, a mix of the two, and inputs to embed or rank."""

import itertools
import re
from collections.abc import Mapping, Sequence

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.tokenizer import too_long

# Either text or token ids.
_Piece = pb.Prompt | pb.PromptPiece
_RERANK_SLOT = re.compile(r"\{(query|document)\}")


def with_one_bos(vocabulary: Vocabulary, tokens: list[int]) -> list[int]:
    bos = vocabulary.bos
    if bos is None or not vocabulary.wants_bos:
        return tokens
    return [bos, *itertools.dropwhile(lambda token: token == bos, tokens)]


class Texts:
    """Tokenizes such prompts. `context_tokens` only spares it the work on what is far too long; zero is no limit."""

    def __init__(self, vocabulary: Vocabulary, markers: Markers) -> None:
        self._vocabulary, self._markers = vocabulary, markers
        self._rerank_template = vocabulary.template("rerank")
        self._is_encoder = (
            vocabulary.metadata(f"{vocabulary.metadata('general.architecture')}.attention.causal") == "false"
        )

    def prompt(self, request: wpb.PrepareRequest) -> list[int]:
        """The tokens of a prompt to go on from. One that starts with text gets a BOS, unless the request says no."""
        parse_special = request.parse_special or not request.HasField("parse_special")
        add_special = request.add_special or not request.HasField("add_special")
        pieces = _pieces(request.prompt, "prompt")
        tokens = self._joined(pieces, request.context_tokens, "prompt", parse_special=parse_special)
        wants_bos = add_special and tokens and pieces[0].HasField("text")
        if not wants_bos:
            return tokens
        # Nothing goes on from an encoder's text, so it gets the tokens that embedding it would use.
        end = self._vocabulary.input_ends[1] if self._is_encoder else []
        return with_one_bos(self._vocabulary, tokens) + end

    def inputs(self, request: wpb.PrepareInputsRequest, context_tokens: int) -> wpb.PrepareInputsResponse:
        """The tokens of each input to embed, or of each document joined to the query."""
        response, query = wpb.PrepareInputsResponse(), request.query if request.HasField("query") else None
        for index, given in enumerate(request.inputs, request.first_index):
            field = f"inputs[{index}]" if query is None else f"documents[{index}]"
            try:
                if query is None:
                    tokens = self._input(given, context_tokens, field)
                else:
                    tokens = self._pair(query, given.text, context_tokens, field)
            except ContextLengthError as error:
                raise _too_long_input(error.prompt_tokens, context_tokens, field, exact=False) from None
            if len(tokens) > context_tokens:
                raise _too_long_input(len(tokens), context_tokens, field, exact=True)
            if not tokens:
                raise InvalidRequestError(f"{field} has no tokens", field=field)
            response.inputs.add(ids=tokens)
        return response

    def bias(self, text_bias: Mapping[str, float]) -> dict[int, float]:
        """The bias of each token of the texts. The biases of a token that several texts have add up."""
        bias: dict[int, float] = {}
        for text, value in sorted(text_bias.items()):
            for token in set(self._markers.tokenize_plain(text)):
                bias[token] = bias.get(token, 0.0) + value
        return {token: max(-100.0, min(value, 100.0)) for token, value in bias.items()}

    def _input(self, given: pb.Prompt, context_tokens: int, field: str) -> list[int]:
        pieces = _pieces(given, field)
        tokens = self._joined(pieces, context_tokens, field, parse_special=True)
        if not pieces or not pieces[0].HasField("text"):
            return tokens
        before, after = self._vocabulary.input_ends
        return before + tokens + after

    def _pair(self, query: str, document: str, context_tokens: int, field: str) -> list[int]:
        markers = self._markers
        markers.tokenizer.refuse_far_above(context_tokens, (query + document).encode(), field)
        if self._rerank_template is None:
            before, between, after = self._vocabulary.pair_joints
            return before + markers.tokenize_plain(query) + between + markers.tokenize_plain(document) + after
        # Filled in after the split, so that a marker in either stays text.
        parts, texts = markers.split(self._rerank_template), {"query": query, "document": document}
        parts[::2] = [_RERANK_SLOT.sub(lambda slot: texts[slot[1]], part) for part in parts[::2]]
        return list(itertools.chain.from_iterable(markers.tokenize(parts)))

    def _joined(self, pieces: Sequence[_Piece], context_tokens: int, field: str, *, parse_special: bool) -> list[int]:
        markers = self._markers
        # Unlike reading the field, this makes no str of a huge text.
        text = b"".join(piece.SerializeToString() for piece in pieces if piece.HasField("text"))
        n_ids = sum(len(piece.tokens.ids) for piece in pieces)
        if 0 < context_tokens < n_ids:
            raise too_long(n_ids, context_tokens, field, exact=not text)
        markers.tokenizer.refuse_far_above(context_tokens, text, field, parse_special=parse_special)
        tokenize = markers.tokenize_marked if parse_special else markers.tokenize_plain
        tokens: list[int] = []
        for piece in pieces:
            ids = list(piece.tokens.ids)
            self._vocabulary.check(ids, field)
            tokens += ids or tokenize(piece.text)
        return tokens


def _pieces(prompt: pb.Prompt, field: str) -> Sequence[_Piece]:
    if prompt.HasField("mixed"):
        return prompt.mixed.pieces
    if prompt.WhichOneof("kind") in ("text", "tokens"):
        return [prompt]
    kinds = "text, token ids or a chat" if field == "prompt" else "text or token ids"
    raise InvalidRequestError(f"{field} needs {kinds}", field=field)


def _too_long_input(n_tokens: int, context_tokens: int, field: str, *, exact: bool) -> ContextLengthError:
    return ContextLengthError(
        f"{field} has {'' if exact else 'about '}{n_tokens} tokens, but the maximum context length is "
        f"{context_tokens} tokens",
        field=field,
        prompt_tokens=n_tokens,
        context_tokens=context_tokens,
    )
