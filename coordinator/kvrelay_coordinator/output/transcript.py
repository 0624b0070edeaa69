"""One choice's answer. What it gives depends only on the tokens fed, so a replay elsewhere continues it exactly."""

import codecs
from collections.abc import Sequence

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_common.answer_forms import NAMED_FORMS
from kvrelay_coordinator.output.answer import AnswerReader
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
        is_named = output.tool_form and not output.HasField("form")
        form = NAMED_FORMS[output.tool_form] if is_named else output.form
        # A control token is read only if it is part of one of these.
        self._spellings = _spellings(output, form)
        self._is_plain = not (self._spellings or any(stop) or n_indent)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cursor = Cursor()
        self._writer = Writer(stop, n_indent, call_id_seed, reads_calls=bool(output.tool_form))
        self._writer.is_reasoning = output.reasoning_open
        schemas = {tool.name: tool.parameters_json for tool in tools} if output.tool_form else {}
        self._reading = AnswerReader(self._cursor, self._writer, output, form, schemas).read()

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
        if not token.end and (not token.control or token.piece in self._spellings):
            self._read(self._decoder.decode(token.piece), delta)
        if was_reasoning or self._writer.is_reasoning:
            delta.reasoning_tokens += 1
        return self._writer.ended

    def finish(self, delta: pb.Delta) -> None:
        """Appends what was held back. Call it once, however the answer ended."""
        self._cursor.ended = True
        self._read(self._decoder.decode(b"", final=True), delta)
        self._writer.flush()
        self._writer.move_to(delta)
        delta.stop_sequence = self._writer.stops.found

    def _read(self, text: str, delta: pb.Delta) -> None:
        self._cursor.extend(text)
        next(self._reading, None)
        self._writer.move_to(delta)


def _spellings(output: worker_pb2.OutputFormat, form: worker_pb2.AnswerForm) -> bytes:
    """All that a model writes to give its answer a structure."""
    keyed = form.keyed
    texts = [output.reasoning_start, output.reasoning_end, form.notation.quote]
    texts += (joint.spelling for joint in form.joints)
    texts += (keyed.first_key, keyed.next_key, keyed.end, keyed.empty, *(m.before + m.after for m in keyed.marks))
    return " ".join(filter(None, texts)).encode()
