"""Builds a fill-in-the-middle prompt, in the layout that code models are trained on and llama-server uses.

    [repository]myproject  [file]name text  ...  [file]filename  [prefix]prefix middle  [suffix]suffix  [middle]

The other files come first and change seldom, so an editor's requests find them in the cache.
"""

from typing import NamedTuple

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_worker.engine.vocabulary import InfillTokens, Vocabulary
from kvrelay_worker.prompts.markers import Markers

# For the text around the cursor, as in llama-server with its default batch. Three quarters go to the prefix.
_NEAR_TOKENS = 2048
# Only so much text is read for each token that can be kept.
_MAX_TOKEN_CHARS = 32
_UNLIMITED_TOKENS = 1 << 20


class InfillPrompt(NamedTuple):
    tokens: list[int]
    # How many of them the other files take.
    shared_tokens: int


def infill_prompt(vocabulary: Vocabulary, markers: Markers, infill: pb.Infill, context_tokens: int) -> InfillPrompt:
    """Drops what is farthest from the cursor, and the first of the files, as far as the context demands."""
    if (special := vocabulary.infill) is None:
        raise InvalidRequestError("this model cannot infill: it has no fill-in-the-middle tokens", field="prompt")
    markers.tokenizer.refuse_far_above(context_tokens, infill.middle.encode(), "prompt")
    context_tokens = context_tokens or _UNLIMITED_TOKENS
    near_tokens = min(_NEAR_TOKENS, context_tokens // 2)
    middle = markers.tokenize_plain(infill.middle)
    prefix = _last_tokens(markers, infill.prefix, 3 * (near_tokens // 4))
    suffix_tokens = max(0, near_tokens // 4 - 2 - len(middle))
    suffix = markers.tokenize_plain(infill.suffix[: suffix_tokens * _MAX_TOKEN_CHARS])[:suffix_tokens]
    # llama-server would let the files fill the context to its last token, with no room for an answer.
    answer_tokens = min(256, context_tokens // 8)
    files = _files(markers, special, infill, context_tokens - near_tokens - answer_tokens)
    bos = [vocabulary.bos] if vocabulary.bos is not None and vocabulary.wants_bos else []
    near = [special.prefix, *prefix, *middle, special.suffix, *suffix, special.middle]
    return InfillPrompt(files + bos + near, len(files))


def _files(markers: Markers, special: InfillTokens, infill: pb.Infill, room_tokens: int) -> list[int]:
    def heading(name: str) -> list[int]:
        if special.file is None:
            return markers.tokenize_plain("\n\n--- snippet ---\n\n")
        return [special.file, *_last_tokens(markers, f"{name}\n", room_tokens)]

    runs = [] if special.file is None else [heading("filename")]
    n_tokens = sum(map(len, runs))
    for file in reversed(infill.files):
        if n_tokens >= room_tokens:
            break
        runs.append(heading(file.name or "tmp") + _last_tokens(markers, file.text, room_tokens - n_tokens))
        n_tokens += len(runs[-1])
    if special.repository is not None:
        runs.append([special.repository, *markers.tokenize_plain("myproject\n")])
    tokens = [token for run in reversed(runs) for token in run]
    return tokens[max(0, len(tokens) - room_tokens) :]


def _last_tokens(markers: Markers, text: str, count: int) -> list[int]:
    """The text's last tokens. It reads the longer end only if the shorter one has too few."""
    for token_chars in (6, _MAX_TOKEN_CHARS):
        start = max(0, len(text) - (count + 16) * token_chars)
        tokens = markers.tokenize_plain(text[start:])
        # The first few tokens after a cut may differ from those of the whole text.
        if not start or len(tokens) >= count + 16:
            break
    return tokens[max(0, len(tokens) - count) :]
