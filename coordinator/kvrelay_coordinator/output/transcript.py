"""One choice's answer. What it gives depends only on the tokens fed, so a replay elsewhere continues it exactly."""

import codecs
from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_common.tool_forms import FORMS
from kvrelay_coordinator.output.answer import read_answer
from kvrelay_coordinator.output.cursor import Cursor
from kvrelay_coordinator.output.writer import Writer


class Transcript:
    """Turns one choice's tokens into reasoning, text and calls, and tells when the text has reached a limit."""

    def __init__(
        self,
        output: worker_pb2.OutputFormat,
        stop: Sequence[str],
        tools: Sequence[pb.Tool],
        call_id_seed: str,
        n_indent: int = 0,
    ) -> None:
        form = FORMS[output.tool_form] if output.tool_form else None
        markers = [output.reasoning_start, output.reasoning_end]
        if form:
            markers += [form.opener, form.closer, *form.inner]
        self._markers = [marker.encode() for marker in markers if marker]
        self._is_plain = not self._markers and not any(stop) and not n_indent
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cursor = Cursor()
        self._writer = Writer(stop, n_indent, call_id_seed, reads_calls=form is not None)
        self._writer.is_reasoning = output.reasoning_open
        schemas = {tool.name: tool.parameters_json for tool in tools}
        self._reading = read_answer(self._cursor, self._writer, output, schemas)

    @property
    def called_tools(self) -> bool:
        """Whether at least one call is complete."""
        return self._writer.complete_calls > 0

    @property
    def reached_line_limit(self) -> bool:
        """Whether `n_indent` or `end_at_line_break` ended the answer, and no stop string before that."""
        return self._writer.lines.reached and not self._writer.stops.found

    def end_at_line_break(self) -> None:
        """Lets the text go on only to the end of its current line."""
        self._writer.lines.is_last_line, self._is_plain = True, False

    def feed(self, token: worker_pb2.Token, delta: pb.Delta) -> bool:
        """Appends what the token settles to the delta. True if a stop string or a line limit has ended the answer."""
        if self._is_plain:
            if not (token.control or token.end):
                delta.text += self._decoder.decode(token.piece)
            return False
        was_reasoning = self._writer.is_reasoning
        self._take(token, delta)
        if was_reasoning or self._writer.is_reasoning:
            delta.reasoning_tokens += 1
        return self._writer.ended

    def _take(self, token: worker_pb2.Token, delta: pb.Delta) -> None:
        piece = token.piece
        # A marker may be a control token followed by a word.
        if (token.control or token.end) and not any(marker.startswith(piece) for marker in self._markers):
            return
        self._read(self._decoder.decode(piece), delta)

    def finish(self, delta: pb.Delta) -> None:
        """Appends what was held back. Call it once, however the answer ended."""
        self._cursor.ended = True
        self._read(self._decoder.decode(b"", final=True), delta)
        self._writer.flush()
        delta.stop_sequence = self._writer.stops.found

    def _read(self, text: str, delta: pb.Delta) -> None:
        self._writer.delta = delta
        self._cursor.extend(text)
        next(self._reading, None)
