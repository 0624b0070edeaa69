"""Collects what a parser settles, and appends it to a Delta. It owns the text's limits, call ids and white space."""

from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.answer_forms import call_id
from kvrelay_coordinator.output.lines import LineLimits
from kvrelay_coordinator.output.stops import Stops


class _Trimmed:
    """Holds back trailing white space, which is the template's own if a marker follows."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        body = text.rstrip()
        settled = self.flush() + body if body else ""
        self._held.append(text[len(body) :])
        return settled

    def flush(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held


class Writer:
    """Collects reasoning, text and calls for a Delta. Once the text has reached a limit, it adds no call."""

    def __init__(self, stop: Sequence[str], n_indent: int, call_id_seed: str, *, reads_calls: bool) -> None:
        self.stops = Stops(stop)
        self.lines = LineLimits(n_indent)
        self.complete_calls = 0
        self.is_reasoning = False
        # What is settled and not yet in a Delta. Each append to a Delta's string copies it, so they are kept few.
        self._new_text: list[str] = []
        self._new_reasoning: list[str] = []
        self._new_calls: list[tuple[pb.ToolCallDelta, list[str]]] = []
        self._seed = call_id_seed
        self._calls = 0
        self._text = _Trimmed() if reads_calls else None
        self._reasoning = _Trimmed()
        self._after_call = False

    @property
    def ended(self) -> bool:
        return bool(self.stops.found) or self.lines.reached

    def reasoning(self, text: str) -> None:
        if settled := self._reasoning.feed(text):
            self._new_reasoning.append(settled)

    def text(self, text: str) -> None:
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        text = self.lines.feed(text)
        if settled := self.stops.feed(self._text.feed(text) if self._text else text):
            self._new_text.append(settled)

    def start_call(self, name: str, model_id: str) -> None:
        """Drops the white space before the call. `model_id` is empty unless the model wrote one."""
        if self._text:
            self._text.flush()
        self.flush()
        self._after_call = True
        if not self.ended:
            unique = call_id(f"{self._seed}/{self._calls}", model_id)
            self._new_calls.append((pb.ToolCallDelta(index=self._calls, id=unique, name=name), []))
            self._calls += 1

    def arguments(self, text: str) -> None:
        if self.ended or not text:
            return
        if not self._new_calls:
            self._new_calls.append((pb.ToolCallDelta(index=self._calls - 1), []))
        self._new_calls[-1][1].append(text)

    def end_call(self) -> None:
        if not self.ended:
            self.complete_calls += 1

    def flush(self) -> None:
        """Settles the text that was held back."""
        spaces = self._text.flush() if self._text else ""
        if rest := self.stops.feed(spaces) + self.stops.flush():
            self._new_text.append(rest)

    def move_to(self, delta: pb.Delta) -> None:
        """Appends what has been settled since the last time."""
        if self._new_text:
            delta.text += "".join(self._new_text)
            self._new_text.clear()
        if self._new_reasoning:
            delta.reasoning += "".join(self._new_reasoning)
            self._new_reasoning.clear()
        for call, parts in self._new_calls:
            if not delta.tool_calls or delta.tool_calls[-1].index != call.index:
                delta.tool_calls.append(call)
            delta.tool_calls[-1].arguments += "".join(parts)
        self._new_calls.clear()
