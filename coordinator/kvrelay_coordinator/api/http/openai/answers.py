"""Writes a generation as one body or as a stream of chunks, with its usage and its traces."""

import time
from collections.abc import AsyncGenerator, Sequence
from functools import cache

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import errors, logprobs, traces
from kvrelay_coordinator.api.http.exchange import COMMENT_PING, EventTemplate, event
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.interlude import Interlude
from kvrelay_coordinator.api.http.joining import join
from kvrelay_coordinator.api.http.openai.shapes import Shape
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.api.http.timings import Stopwatch, of_trace
from kvrelay_coordinator.requests.relay import Generation

_FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class OpenAiInterlude(Interlude):
    """Its chunks have no choices, as the last one with the usage has none."""

    def __init__(self, call: Call, shape: type[Shape], request_id: str) -> None:
        super().__init__(call)
        self._head = {"id": shape.id_prefix + request_id, "object": shape.chunk_object, "created": int(time.time())}

    def progressed(self, report: Json) -> str:
        return event(self._head | {"model": self._call.request.model, "choices": [], "prompt_progress": report})

    def failure(self, error: KvrelayError) -> str:
        return event(errors.body(error))


class Answer:
    """The answer to a chat or a text completion: `whole` is its body, and `events` its stream."""

    def __init__(self, call: Call, generation: Generation, shapes: Sequence[Shape]) -> None:
        """`shapes` has one for each choice."""
        self._call, self._generation, self._shapes = call, generation, shapes
        self._shape = shapes[0]
        self._start()

    def _start(self) -> None:
        """Takes in the generation's Started, which changes if the weights are replaced before the first token."""
        call, generation, shape = self._call, self._generation, self._shape
        lengths = generation.started.prompt_tokens
        self._watches = [Stopwatch(length) for length in lengths for _ in range(call.choices_per_prompt)]
        self._traces: dict[int, pb.Trace] = {}
        self._reasoning_tokens = 0
        self._with_prompt_logprobs: set[int] = set()
        self._head: Json = {
            "id": shape.id_prefix + generation.started.request_id,
            "object": shape.chunk_object if call.stream else shape.whole_object,
            "created": int(time.time()),
            "model": generation.started.model,
            "system_fingerprint": generation.started.system_fingerprint,
        }
        if call.include_usage:
            self._head["usage"] = None

    async def whole(self) -> Json:
        choices = await join(self._generation, len(self._shapes))
        self._start()
        for choice in choices:
            self._count(choice)
        parts = [self._choice(self._shapes[choice.choice].whole(choice), choice) for choice in choices]
        body = {**self._head, "choices": parts, "usage": self._usage(), **self._ending()}
        if "message" in parts[0] and "prompt_logprobs" in parts[0]:
            body["prompt_logprobs"] = parts[0]["prompt_logprobs"]  # where vLLM has them in a chat
        return body

    async def events(self) -> AsyncGenerator[str, None]:
        # Held until there is something to say, so that a client's first chunk still marks the first token.
        pending, template = self._openings(), cache(self._template)
        request = self._call.request
        is_plain = not (self._call.echo or self._call.timings_per_token)
        is_plain &= not (request.HasField("logprobs") or request.HasField("prompt_logprobs"))
        async for response in self._generation:
            delta = response.delta
            text, reasoning = delta.text, delta.reasoning
            if is_plain and bool(text) != bool(reasoning) and not (delta.finish_reason or delta.tool_calls):
                # Nearly every token takes this way.
                self._count(delta)
                told = template(delta.choice, "text" if text else "reasoning").fill(text or reasoning)
            elif response.HasField("started"):
                self._start()
                pending = pending and self._openings()
                continue
            elif chunk := self._progress(response.progress) if response.HasField("progress") else self._chunk(delta):
                told = event(chunk)
            else:
                continue
            yield pending + told
            pending = ""
        if self._call.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage(), **self._ending()})
        yield "data: [DONE]\n\n"

    def ping(self) -> str:
        return COMMENT_PING

    def failure(self, error: KvrelayError) -> str:
        return event(errors.body(error))

    def _openings(self) -> str:
        """The first chunk of every choice. They go in order, because OpenAI's SDK numbers choices as it meets them."""
        if (opening := self._shape.opening) is None:
            return ""
        return "".join(event(self._notice(index, opening)) for index in range(len(self._shapes)))

    def _notice(self, index: int, content: Json) -> Json:
        return {**self._head, "choices": [{"index": index, **content, "logprobs": None, "finish_reason": None}]}

    def _progress(self, progress: pb.Progress) -> Json | None:
        report = self._watches[progress.choice].progress(progress)
        if not self._call.return_progress:
            return None
        return self._notice(progress.choice, self._shape.nothing) | {"prompt_progress": report}

    def _template(self, choice: int, field: str) -> EventTemplate:
        """For the chunks of a choice whose deltas have only this field."""
        shape = self._shapes[choice]
        return EventTemplate(
            lambda text: self._notice(
                choice, shape.part(pb.Delta(text=text) if field == "text" else pb.Delta(reasoning=text))
            )
        )

    def _chunk(self, delta: pb.Delta) -> Json | None:
        self._count(delta)
        has_words = delta.text or delta.reasoning or delta.tool_calls
        if not (has_words or delta.logprobs or delta.prompt_logprobs or delta.finish_reason):
            return None
        chunk = {**self._head, "choices": [self._choice(self._shapes[delta.choice].part(delta), delta)]}
        if self._call.timings_per_token:
            chunk["timings"] = self._watches[delta.choice].timings(delta)
        if len(self._traces) == len(self._shapes) and not self._call.include_usage:
            chunk |= self._ending()
        return chunk

    def _count(self, delta: pb.Delta) -> None:
        self._watches[delta.choice].n_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.finish_reason:
            self._traces[delta.choice] = delta.trace

    def _choice(self, content: Json, delta: pb.Delta) -> Json:
        choice = {"index": delta.choice, **content, "logprobs": self._shapes[delta.choice].logprobs(delta)}
        if (n_top := self._call.prompt_logprobs) is not None and delta.prompt_logprobs:
            choice["prompt_logprobs"] = [logprobs.by_token_id(entry, n_top) for entry in delta.prompt_logprobs]
            if delta.choice not in self._with_prompt_logprobs:
                self._with_prompt_logprobs.add(delta.choice)
                choice["prompt_logprobs"][0] = None  # nothing predicts the first token
        return choice | {"finish_reason": _FINISH_REASONS.get(delta.finish_reason)}

    def _usage(self) -> Json:
        lengths, n = self._generation.started.prompt_tokens, self._call.choices_per_prompt
        n_tokens = sum(watch.n_tokens for watch in self._watches)
        # All but one of a prompt's choices find it cached by that one, which is no hit for the request.
        cached = sum(min(self._traces[p * n + i].cached_tokens for i in range(n)) for p in range(len(lengths)))
        return {
            "prompt_tokens": sum(lengths),
            "completion_tokens": n_tokens,
            "total_tokens": sum(lengths) + n_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _ending(self) -> Json:
        """How the request was served. The timings are those of its first choice."""
        in_order = [trace for _, trace in sorted(self._traces.items())]
        timings = of_trace(in_order[0], self._watches[0].n_tokens)
        return {"timings": timings, "kvrelay": traces.describe(self._generation.started, in_order)}
