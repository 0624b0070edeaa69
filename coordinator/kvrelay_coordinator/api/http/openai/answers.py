"""Writes a generation as one body or as a stream of chunks, with its usage and its traces."""

import time
from collections.abc import AsyncGenerator
from functools import cache

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import errors, traces
from kvrelay_coordinator.api.http.exchange import EventTemplate, event
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.joining import join
from kvrelay_coordinator.api.http.openai.shapes import Shape
from kvrelay_coordinator.api.http.parameters import Call
from kvrelay_coordinator.core.lifecycle.validation import choices_per_prompt
from kvrelay_coordinator.requests.relay import Generation

_FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Answer:
    """The answer to a chat or a text completion: `whole` is its body, and `events` its stream."""

    def __init__(self, call: Call, generation: Generation, shape: type[Shape]) -> None:
        self._call, self._generation, self._shape = call, generation, shape
        self._n = choices_per_prompt(call.request)
        self._shapes = [shape() for _ in range(len(call.request.prompts) * self._n)]
        self._traces: dict[int, pb.Trace] = {}
        self._n_tokens = self._reasoning_tokens = 0
        self._started_s = time.monotonic()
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
        for choice in choices:
            self._count(choice)
        parts = [self._choice(self._shapes[choice.choice].whole(choice), choice) for choice in choices]
        return {**self._head, "choices": parts, "usage": self._usage(), "kvrelay": self._trace()}

    async def events(self) -> AsyncGenerator[str, None]:
        # Held until there is something to say, so that a client's first chunk still marks the first token.
        pending, template = self._openings(), cache(self._template)
        async for response in self._generation:
            delta = response.delta
            text, reasoning = delta.text, delta.reasoning
            if bool(text) != bool(reasoning) and not (delta.finish_reason or delta.tool_calls or delta.logprobs):
                # Nearly every token takes this way.
                self._count(delta)
                told = template(delta.choice, "text" if text else "reasoning").fill(text or reasoning)
            elif chunk := self._progress(response.progress) if response.HasField("progress") else self._chunk(delta):
                told = event(chunk)
            else:
                continue
            yield pending + told
            pending = ""
        if self._call.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage(), "kvrelay": self._trace()})
        yield "data: [DONE]\n\n"

    def ping(self) -> str:
        return ": ping\n\n"

    def failure(self, error: KvrelayError) -> str:
        return event(errors.body(error))

    def _openings(self) -> str:
        """The first chunk of every choice. They go in order, because OpenAI's SDK numbers choices as it meets them."""
        if (opening := self._shape.opening) is None:
            return ""
        return "".join(event(self._notice(index, opening)) for index in range(len(self._shapes)))

    def _notice(self, index: int, content: Json) -> Json:
        return {**self._head, "choices": [{"index": index, **content, "logprobs": None, "finish_reason": None}]}

    def _progress(self, progress: pb.Progress) -> Json:
        report = {
            "phase": progress.phase,
            "total": progress.total_tokens,
            "processed": progress.done_tokens,
            "time_ms": round((time.monotonic() - self._started_s) * 1000),
        }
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
        if not (delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason):
            return None
        chunk = {**self._head, "choices": [self._choice(self._shapes[delta.choice].part(delta), delta)]}
        if len(self._traces) == len(self._shapes) and not self._call.include_usage:
            chunk["kvrelay"] = self._trace()
        return chunk

    def _count(self, delta: pb.Delta) -> None:
        self._n_tokens += len(delta.tokens)
        self._reasoning_tokens += delta.reasoning_tokens
        if delta.finish_reason:
            self._traces[delta.choice] = delta.trace

    def _choice(self, content: Json, delta: pb.Delta) -> Json:
        logprobs = self._shapes[delta.choice].logprobs(delta.logprobs) if delta.logprobs else None
        reason = _FINISH_REASONS.get(delta.finish_reason)
        return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        lengths, n = self._generation.started.prompt_tokens, self._n
        # All but one of a prompt's choices find it cached by that one, which is no hit for the request.
        cached = sum(min(self._traces[p * n + i].cached_tokens for i in range(n)) for p in range(len(lengths)))
        return {
            "prompt_tokens": sum(lengths),
            "completion_tokens": self._n_tokens,
            "total_tokens": sum(lengths) + self._n_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _trace(self) -> Json:
        return traces.describe(self._generation.started, [trace for _, trace in sorted(self._traces.items())])
