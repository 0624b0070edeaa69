"""Writes a generation as llama-server's /completion does, whole or as a stream."""

from collections.abc import AsyncGenerator, Iterator
from typing import Any

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import errors, logprobs, traces
from kvrelay_coordinator.api.http.exchange import COMMENT_PING, event
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.interlude import Interlude
from kvrelay_coordinator.api.http.joining import join
from kvrelay_coordinator.api.http.llama import settings
from kvrelay_coordinator.api.http.llama.request import NativeCall
from kvrelay_coordinator.api.http.timings import Stopwatch
from kvrelay_coordinator.requests.relay import Generation

# Slots belong to workers, and a stream may move between them.
_NO_SLOT = -1


class NativeInterlude(Interlude):
    """Its chunks are those of a choice that has no tokens yet."""

    def progressed(self, report: Json) -> str:
        return event(_chunk(0, "", [], n_predicted=0, n_prompt=0) | {"prompt_progress": report})

    def failure(self, error: KvrelayError) -> str:
        return event(errors.llama_body(error))


def _chunk(index: int, text: str, tokens: list[int], *, n_predicted: int, n_prompt: int) -> Json:
    return {
        "index": index,
        "content": text,
        "tokens": tokens,
        "stop": False,
        "id_slot": _NO_SLOT,
        "tokens_predicted": n_predicted,
        "tokens_evaluated": n_prompt,
    }


class NativeAnswer:
    """The answer to one request: `whole` is its body, and `events` its stream."""

    def __init__(self, asked: NativeCall, generation: Generation, context_tokens: int) -> None:
        self._asked, self._call, self._generation = asked, asked.call, generation
        self._context_tokens = context_tokens
        self._watches = [Stopwatch(self._n_prompt(index)) for index in range(self._call.n_choices)]
        self._with_new_line: set[int] = set()
        self._spell = logprobs.as_probs if self._call.request.sampling.post_sampling_probs else logprobs.as_logprobs

    async def whole(self) -> object:
        """One result, or a list of them if there are several choices."""
        results = []
        for choice in await join(self._generation, self._call.n_choices):
            self._count(choice)
            more: Json = {"content": choice.text, "tokens": list(choice.tokens) if self._asked.return_tokens else []}
            if choice.logprobs:
                more["completion_probabilities"] = list(map(self._spell, choice.logprobs))
            results.append(self._result(choice, more))
        return results if len(results) > 1 else results[0]

    async def events(self) -> AsyncGenerator[str, None]:
        async for response in self._generation:
            if told := "".join(map(event, self._chunks(response))):
                yield told

    def ping(self) -> str:
        return COMMENT_PING

    def failure(self, error: KvrelayError) -> str:
        return event(errors.llama_body(error))

    def _count(self, delta: pb.Delta) -> None:
        self._watches[delta.choice].n_tokens += len(delta.tokens)
        if "\n" in delta.text:
            self._with_new_line.add(delta.choice)

    def _chunk(self, index: int, text: str, tokens: list[int]) -> Json:
        return _chunk(index, text, tokens, n_predicted=self._watches[index].n_tokens, n_prompt=self._n_prompt(index))

    def _n_prompt(self, index: int) -> int:
        return self._generation.started.prompt_tokens[index // self._call.choices_per_prompt]

    def _chunks(self, response: pb.GenerateResponse) -> Iterator[Json]:
        if response.HasField("progress"):
            report = self._watches[response.progress.choice].progress(response.progress)
            if self._call.return_progress:
                yield self._chunk(response.progress.choice, "", []) | {"prompt_progress": report}
            return
        self._count(delta := response.delta)
        more: Json = {"timings": self._watches[delta.choice].timings(delta)} if self._call.timings_per_token else {}
        # Clients that ask for probabilities expect one token in each chunk.
        for number, entry in enumerate(delta.logprobs, 1):
            chunk = self._chunk(delta.choice, delta.text if number == len(delta.logprobs) else "", [entry.chosen.token])
            yield chunk | more | {"completion_probabilities": [self._spell(entry)]}
        if (delta.tokens or delta.text) and not delta.logprobs:
            yield self._chunk(delta.choice, delta.text, list(delta.tokens)) | more
        if delta.finish_reason:
            yield self._result(delta, {})

    def _result(self, last: pb.Delta, more: Json) -> Json:
        """What is said of a choice at its end."""
        index, request, started = last.choice, self._call.request, self._generation.started
        n_tokens = self._n_prompt(index) + self._watches[index].n_tokens
        ending = "limit" if last.finish_reason == pb.FINISH_REASON_LENGTH else "word" if last.stop_sequence else "eos"
        result = self._chunk(index, "", []) | more
        result |= {
            "stop": True,
            "model": started.model,
            "generation_settings": settings.of_request(request, started.seed),
            "prompt": request.prompts[index // self._call.choices_per_prompt].text,
            "has_new_line": index in self._with_new_line,
            "truncated": last.trace.dropped_tokens > 0 or n_tokens >= self._context_tokens,
            "stop_type": ending,
            "stopping_word": last.stop_sequence,
            "tokens_cached": last.trace.cached_tokens,
            "timings": self._watches[index].timings(last),
            "kvrelay": traces.describe(started, [last.trace]),
        }
        if paths := self._asked.response_fields:
            return {path: found for path in paths if (found := _at(result, path)) is not None}
        return result


def _at(value: Any, path: str) -> Any:
    for name in path.split("/"):
        value = value.get(name) if isinstance(value, dict) else None
    return value
