"""Writes a generation as a response of OpenAI's Responses API, whole or as its events."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterable, Iterator

from kvrelay.errors import KvrelayError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_coordinator.api.http import custom_tools, errors
from kvrelay_coordinator.api.http.blocks import Block, Blocks
from kvrelay_coordinator.api.http.exchange import named_event
from kvrelay_coordinator.api.http.fields import Json
from kvrelay_coordinator.api.http.interlude import Interlude
from kvrelay_coordinator.api.http.responses.items import sealed
from kvrelay_coordinator.api.http.responses.request import ResponseCall
from kvrelay_coordinator.requests.relay import Generation

# For each form that a block takes: the name in its events, and the field that holds its whole text.
_EVENTS = {
    "output_text": ("output_text", "text"),
    "reasoning_text": ("reasoning_text", "text"),
    "summary_text": ("reasoning_summary_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Envelope(Interlude):
    """A response without its output, and the numbering of its events."""

    def __init__(self, request: ResponseCall, request_id: str) -> None:
        super().__init__(request.call)
        self._echo, self._numbers = request.echoed, itertools.count()
        self.started = pb.Started(request_id=request_id, model=request.call.request.model)
        self._created, self._is_open = int(time.time()), False

    def response(self, status: str) -> Json:
        return self._echo | {
            "id": f"resp_{self.started.request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self.started.model,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def spell(self, events: Iterable[Json]) -> str:
        return "".join(named_event(event | {"sequence_number": next(self._numbers)}) for event in events)

    def opening(self) -> str:
        if self._is_open:
            return ""
        response, self._is_open = self.response("in_progress"), True
        return self.spell({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def in_progress(self, report: Json) -> Json:
        return {"type": "response.in_progress", "response": self.response("in_progress"), "prompt_progress": report}

    def progressed(self, report: Json) -> str:
        return self.spell([self.in_progress(report)])

    def ping(self) -> str:
        """A sign of life. It is an event, because Codex does not count a comment as one."""
        return self.spell([{"type": "keepalive"}])

    def failure(self, error: KvrelayError) -> str:
        """Ends the stream with two events: OpenAI's SDKs raise at the first, and Codex reads the second."""
        detail = errors.body(error)["error"]
        failed = self.response("failed") | {"error": {"code": error.code, "message": error.message}}
        return self.spell(
            [{**detail, "type": "error", "error": detail}, {"type": "response.failed", "response": failed}]
        )


class ResponseAnswer:
    """The answer to one request: `whole` is its body, and `events` its stream."""

    def __init__(self, request: ResponseCall, envelope: Envelope, generation: Generation) -> None:
        self._request, self._envelope, self._blocks = request, envelope, Blocks(generation)
        self.started = envelope.started = generation.started

    async def whole(self) -> Json:
        await self._blocks.finish(self)
        return self._finished()

    async def events(self) -> AsyncGenerator[str, None]:
        yield self._envelope.opening()
        async for events in self._blocks.told_by(self):
            if self._request.call.timings_per_token and self._blocks.n_tokens:
                events = [event | {"timings": self._blocks.watch.timings(self._blocks.last)} for event in events]
            yield self._envelope.spell(events)
        response = self._finished()
        yield self._envelope.spell(
            [{"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}]
        )

    def ping(self) -> str:
        return self._envelope.ping()

    def failure(self, error: KvrelayError) -> str:
        return self._envelope.failure(error)

    def progressed(self, report: Json) -> Iterator[Json]:
        if self._request.call.return_progress:
            yield self._envelope.in_progress(report)

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, done=False)}
        yield from self._part_event(block, "added")

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        # A custom tool's input is still inside JSON, so it comes in one piece, at the end.
        if self._form(block) != "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": piece})

    def closed(self, block: Block) -> Iterator[Json]:
        form, text = self._form(block), self._text(block)
        if form == "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": text})
        yield self._text_event(block, "done", {_EVENTS[form][1]: text})
        yield from self._part_event(block, "done")
        # Agents run a call as soon as it is done, whatever its status, and keep it in their history.
        if not (block.kind == "call" and block.cut_off):
            yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _form(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if block.name in self._request.call.custom_tools else "function_call"
        if block.kind == "reasoning":
            return "summary_text" if self._request.summarizes else "reasoning_text"
        return "output_text"

    def _text(self, block: Block) -> str:
        return custom_tools.input_of(block.text) if self._form(block) == "custom_tool_call" else block.text

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.started.request_id}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        if block.kind != "call":
            place["summary_index" if self._form(block) == "summary_text" else "content_index"] = 0
        return place

    def _text_event(self, block: Block, step: str, fields: Json) -> Json:
        event = {"type": f"response.{_EVENTS[self._form(block)][0]}.{step}", **self._place(block), **fields}
        return event | {"logprobs": []} if block.kind == "text" else event

    def _part_event(self, block: Block, step: str) -> Iterator[Json]:
        if block.kind != "call":
            name = "reasoning_summary_part" if self._form(block) == "summary_text" else "content_part"
            yield {"type": f"response.{name}.{step}", **self._place(block), "part": self._part(block)}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": self._form(block), "text": block.text}
        return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part

    def _item(self, block: Block, *, done: bool = True) -> Json:
        form, parts = self._form(block), [self._part(block)] if done else []
        status = "in_progress" if not done else "incomplete" if block.cut_off else "completed"
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if block.kind == "reasoning":
            item |= {"type": "reasoning", "summary": [], "summary" if form == "summary_text" else "content": parts}
            return item | {"encrypted_content": sealed(block.text)} if done and self._request.seals else item
        tool = self._request.tools[block.name]
        item |= {"type": form, "call_id": block.call_id, "name": tool.name, _EVENTS[form][1]: self._text(block)}
        return item | {"namespace": tool.namespace} if tool.namespace else item

    def _finished(self) -> Json:
        blocks = self._blocks
        is_cut = blocks.last.finish_reason == pb.FINISH_REASON_LENGTH
        return self._envelope.response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, blocks.blocks)),
            "usage": {
                "input_tokens": blocks.prompt_tokens,
                "input_tokens_details": {"cached_tokens": blocks.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": blocks.n_tokens,
                "output_tokens_details": {"reasoning_tokens": blocks.reasoning_tokens},
                "total_tokens": blocks.prompt_tokens + blocks.n_tokens,
            },
            "timings": blocks.watch.timings(blocks.last),
            "kvrelay": blocks.trace(),
        }
