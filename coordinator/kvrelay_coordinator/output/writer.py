"""Collects what a parser settles, and appends it to a Delta. It owns the text's limits, call ids and white space."""

import hashlib
from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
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
    """Appends reasoning, text and calls to `delta`. Once the text has reached a limit, it adds no call."""

    def __init__(self, stop: Sequence[str], n_indent: int, call_id_seed: str, *, reads_calls: bool) -> None:
        self.stops = Stops(stop)
        self.lines = LineLimits(n_indent)
        self.complete_calls = 0
        self.is_reasoning = False
        # Set before each piece is parsed.
        self.delta = pb.Delta()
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
            self.delta.reasoning += settled

    def text(self, text: str) -> None:
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        text = self.lines.feed(text)
        if settled := self.stops.feed(self._text.feed(text) if self._text else text):
            self.delta.text += settled

    def start_call(self, name: str) -> None:
        """Drops the white space before the call, and gives the call an id that depends only on the seed."""
        if self._text:
            self._text.flush()
        self.flush()
        self._after_call = True
        if not self.ended:
            digest = hashlib.sha256(f"{self._seed}/{self._calls}".encode()).hexdigest()
            self.delta.tool_calls.add(index=self._calls, id=f"call_{digest[:24]}", name=name)
            self._calls += 1

    def arguments(self, text: str) -> None:
        if self.ended or not text:
            return
        calls, index = self.delta.tool_calls, self._calls - 1
        if calls and calls[-1].index == index:
            calls[-1].arguments += text
        else:
            calls.add(index=index, arguments=text)

    def end_call(self) -> None:
        if not self.ended:
            self.complete_calls += 1

    def flush(self) -> None:
        """Appends the text that was held back."""
        spaces = self._text.flush() if self._text else ""
        if rest := self.stops.feed(spaces) + self.stops.flush():
            self.delta.text += rest
