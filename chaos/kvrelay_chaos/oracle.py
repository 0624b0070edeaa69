"""Says what is wrong with an answer, by working it out again in one bare context that no fault can reach."""

import base64
import codecs
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from kvrelay import _requests
from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_chaos.history import Answer, Request
from kvrelay_chaos.rotating_reference import rotating_rows
from kvrelay_chaos.window_reference import WindowReference
from kvrelay_chaos.workload import CONTEXT_TOKENS
from kvrelay_common.chats import image_parts
from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_common.sampling import lookback_tokens, merged
from kvrelay_coordinator.output import Transcript
from kvrelay_worker.config.answers import AnswerConfig
from kvrelay_worker.engine.context import Logits
from kvrelay_worker.engine.projector import Projector
from kvrelay_worker.engine.reference import Reference
from kvrelay_worker.engine.sampler import Sampler, log_softmax
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.images.files import read_pixels
from kvrelay_worker.models.digest import file_digest
from kvrelay_worker.models.files import ModelFiles
from kvrelay_worker.prompts.setup import prompter_maker

_NUDGES = 600
_REBUILD_LAG = 4


class _Mask:
    """What the grammar allows at the current token. It does not advance, so a token can be drawn again and again."""

    def __init__(self, size: int) -> None:
        self.row = np.zeros(size, np.float32)

    def mask(self, logits: Logits) -> None:
        logits += self.row

    def accept(self, token: int) -> None:
        """The oracle advances the grammar itself, by the token that the cluster chose."""


def _nudged(row: Logits, token: int, tolerance: float) -> Iterator[Logits]:
    """Rows that rounding could have made of this one: first those most in the token's favour, then random ones."""
    ids = np.arange(len(row))
    for raised in (ids == token, ids < token, ids > token, row > row[token], row < row[token]):
        yield row + np.where(raised, tolerance, -tolerance).astype(np.float32)
    rng = np.random.default_rng(token)
    for scale in itertools.islice(itertools.cycle((1, 0.3, 0.1)), _NUDGES):
        yield row + (rng.uniform(-tolerance, tolerance, len(row)) * scale).astype(np.float32)


def _drift(expected: Logits, reported: Sequence[tuple[int, float]]) -> float:
    ids, values = map(np.array, zip(*reported, strict=True))
    # Also by rank, or a list that leaves out the most likely token would pass.
    best = np.sort(np.partition(expected, 1 - len(ids))[1 - len(ids) :])[::-1]
    return float(np.abs(np.concatenate([values - expected[ids], values[1:] - best])).max())


class Oracle:
    """Judges the answers of one set of weights. A `tolerance` of zero demands equality, bit for bit."""

    def __init__(self, model: ModelFiles, tolerance: float, threads: int = 1, mmproj: Path | None = None) -> None:
        self._weights, self._tolerance = Weights(model.paths), tolerance
        self.vocabulary = self._weights.vocabulary
        self._prompter = prompter_maker(AnswerConfig())(self._weights)
        kind = WindowReference if self._weights.window_tokens and not tolerance else Reference
        self.reference = kind(self._weights, CONTEXT_TOKENS, threads=threads)
        self._projector = None
        if mmproj and kind is Reference:
            self._projector = Projector(mmproj, file_digest(mmproj), self._weights, threads, None, PAGE_TOKENS)
        self.sees = self._projector is not None
        self._images: dict[str, list[int]] = {}
        self.checked_tokens = self.undecided_tokens = 0
        self.largest_drift = 0.0

    def close(self) -> None:
        self.reference.close()
        self._weights.close()

    def prepare(self, options: dict[str, Any]) -> tuple[pb.GenerateRequest, wpb.PrepareResponse]:
        rest: Any = {name: value for name, value in options.items() if name != "prompt"}
        asked = _requests.generate(options.get("prompt"), rest)
        images = [self._image_tokens(part.image_url) for _, part in image_parts(asked.prompts[0])]
        request = wpb.PrepareRequest(prompt=asked.prompts[0], constraint=asked.constraint)
        return asked, self._prompter.prepare(request, images)

    def _image_tokens(self, data_url: str) -> list[int]:
        assert self._projector and isinstance(self.reference, Reference)
        if data_url not in self._images:
            file = base64.b64decode(data_url.partition(",")[2])
            tiling = self._projector.tile(read_pixels(file), blake3(file).digest())
            self.reference.show(self._projector, tiling)
            self._images[data_url] = tiling.tokens.tolist()
        return self._images[data_url]

    def accepts(self, **options: Any) -> bool:
        try:
            self.prepare(options)
        except InvalidRequestError:
            return False
        return True

    def problem(self, request: Request) -> str | None:
        """The first thing wrong with it. An answer that was cut short must be the beginning of a right one."""
        asked, prepared = self.prepare(request.options)
        if request.prompt_tokens != len(prepared.tokens):
            return f"the prompt has {len(prepared.tokens)} tokens, not {request.prompt_tokens}"
        if len(request.answers) != (asked.n or 1):
            return f"{len(request.answers)} choices came, not {asked.n or 1}"
        for choice, answer in enumerate(request.answers):
            if request.outcome == "answered" and not answer.finish_reason:
                return f"choice {choice}: it has no end"
            problem = (
                self._shape_problem(asked, answer)
                or self._token_problem(asked, prepared, choice, answer)
                or self._text_problem(asked, prepared.output, f"{request.request_id}-{choice}", answer)
            )
            if problem:
                return f"choice {choice}: {problem}"
        return None

    def _shape_problem(self, asked: pb.GenerateRequest, answer: Answer) -> str | None:
        if [entry[0][0] for entry in answer.logprobs] != answer.tokens:
            return "its tokens are not those of its logprobs"
        if len(answer.tokens) > asked.max_tokens:
            return f"it has {len(answer.tokens)} tokens, above max_tokens"
        for index, entry in enumerate(answer.logprobs):
            ids = {token for token, _ in entry[1:]}
            if len(ids) != asked.logprobs or not all(0 <= token < self.vocabulary.size for token, _ in entry):
                return f"token {index} lacks valid top logprobs"
        return None

    def _token_problem(
        self, asked: pb.GenerateRequest, prepared: wpb.PrepareResponse, choice: int, answer: Answer
    ) -> str | None:
        if not answer.tokens:
            return None
        prompt, tokens = list(prepared.tokens), answer.tokens
        matcher = self._prompter.grammars.matcher(prepared.grammar, []) if prepared.grammar else None
        mask = _Mask(self.vocabulary.size) if matcher else None
        settings = merged(prepared.sampling, asked.sampling)
        tail = [token for token in prompt[max(len(prompt) - lookback_tokens(settings), 0) :] if token >= 0]

        def sampler_after(count: int) -> Sampler:
            return Sampler(self.vocabulary, settings, choice, tail, tokens[:count], mask, exact=not self._tolerance)

        # One sampler runs from the first token to the last, as it does when nothing fails.
        sampler = sampler_after(0)
        rows = self._rotating_rows(prompt, answer, asked.window) if asked.window.size else self._rows(prompt, tokens)
        for index, (token, row) in enumerate(zip(tokens, rows, strict=True)):
            if problem := self._logprob_problem(log_softmax(row), answer.logprobs[index]):
                return f"token {index}: {problem}"
            if matcher and mask:
                mask.row[:] = 0
                matcher.mask(mask.row)
            if (expected := sampler.sample(row)) != token:
                nudged = _nudged(row, token, self._tolerance) if self._tolerance else ()
                if not any(sampler_after(index).sample(other) == token for other in nudged):
                    return f"token {index} is {token}, but the sampling settings choose {expected}"
                self.undecided_tokens += 1
                sampler = sampler_after(index + 1)
            if matcher:
                matcher.accept(token)
            self.checked_tokens += 1
        return None

    def _rows(self, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[Logits]:
        self.reference.clear()
        yield self.reference.prefill(prompt)
        for token in tokens[:-1]:
            yield self.reference.step([token])[0]

    def _rotating_rows(self, prompt: Sequence[int], answer: Answer, window: pb.Window) -> Iterator[Logits]:
        """The logits of a rotating window. A client is not told where failovers rebuilt it, so this searches."""

        def rows(rebuilds: list[int]) -> Iterator[Logits]:
            assert isinstance(self.reference, Reference)
            return rotating_rows(self.reference, prompt, answer.tokens, window.size, window.keep, rebuilds)

        def agreeing(rebuilds: list[int]) -> int:
            drifts = map(_drift, map(log_softmax, rows(rebuilds)), answer.logprobs)
            return sum(1 for _ in itertools.takewhile(lambda drift: drift <= self._tolerance, drifts))

        found: list[int] = []
        while (agreed := agreeing(found)) < len(answer.tokens):
            # A rebuilt window may agree with the old one for a few tokens.
            earliest = max(agreed - _REBUILD_LAG, window.size - len(prompt) + 1, *found[-1:], 1)
            reach, index = max(((agreeing([*found, at]), at) for at in range(earliest, agreed + 1)), default=(0, 0))
            if reach <= agreed:
                break
            found.append(index)
        return rows(found)

    def _logprob_problem(self, expected: Logits, reported: Sequence[tuple[int, float]]) -> str | None:
        drift = _drift(expected, reported)
        if not drift <= self._tolerance:  # so written, NaN fails too
            return f"its logprobs are off by {drift:.3g}"
        self.largest_drift = max(self.largest_drift, drift)
        return None

    def _text_problem(
        self, asked: pb.GenerateRequest, output: wpb.OutputFormat, call_id_seed: str, answer: Answer
    ) -> str | None:
        if output.tool_form or output.reasoning_end:
            expected = self._parsed(asked, output, call_id_seed, answer.tokens)
        else:
            expected = self._plain(asked, answer.tokens)
        if len(expected.tokens) < len(answer.tokens):
            return f"it goes on after its end at token {len(expected.tokens) - 1}"
        if expected.finish_reason != answer.finish_reason:
            return f"its finish reason is {answer.finish_reason}, but its tokens give {expected.finish_reason}"
        # Until the end, text may trail its tokens.
        text = expected.text if answer.finish_reason else expected.text[: len(answer.text)]
        for part, got, wanted in (
            ("text", answer.text, text),
            ("reasoning", answer.reasoning, expected.reasoning),
            ("tool calls", answer.tool_calls, expected.tool_calls),
        ):
            if got != wanted:
                return f"its {part}: {got!a}, but its tokens spell {wanted!a}"
        return None

    def _plain(self, asked: pb.GenerateRequest, tokens: Sequence[int]) -> Answer:
        """The text and the end of an answer with no tool calls or reasoning. It shares no code with the coordinator."""
        vocabulary, answer = self.vocabulary, Answer()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            answer.tokens.append(token)
            is_end = token in vocabulary.ends
            piece = b"" if is_end or token in vocabulary.control else vocabulary.piece(token)
            answer.text += decoder.decode(piece)
            if is_end or any(stop in answer.text for stop in asked.stop):
                answer.finish_reason = "stop"
            elif len(answer.tokens) == asked.max_tokens:
                answer.finish_reason = "length"
            if answer.finish_reason:
                text = answer.text + decoder.decode(b"", final=True)
                found = [(at + len(stop), at) for stop in asked.stop if (at := text.find(stop)) >= 0]
                answer.text = text[: min(found)[1]] if found else text
                break
        return answer

    def _parsed(
        self, asked: pb.GenerateRequest, output: wpb.OutputFormat, call_id_seed: str, tokens: Sequence[int]
    ) -> Answer:
        """What the coordinator's parser makes of the tokens when nothing interrupts it."""
        vocabulary, answer, delta = self.vocabulary, Answer(), pb.Delta()
        transcript = Transcript(output, asked.stop, asked.prompts[0].chat.tools, call_id_seed)
        for token in tokens:
            answer.tokens.append(token)
            is_end = token in vocabulary.ends
            spelled = wpb.Token(
                id=token, piece=vocabulary.piece(token), control=token in vocabulary.control, end=is_end
            )
            stopped = transcript.feed(spelled, delta) or is_end
            if stopped or len(answer.tokens) == asked.max_tokens:
                transcript.finish(delta)
                answer.finish_reason = "length" if not stopped else "tool_calls" if transcript.called_tools else "stop"
                break
        answer.text, answer.reasoning = delta.text, delta.reasoning
        answer.tool_calls = [[call.id, call.name, call.arguments] for call in delta.tool_calls]
        return answer
