"""Reads an answer from top to bottom, along the joints of its form: reasoning, text and calls."""

import re
from collections.abc import Callable, Mapping

from kvrelay.v1.worker_pb2 import AnswerForm, OutputFormat
from kvrelay_common.answer_forms import ARGUMENTS, END, ID_BLANK, NAME, START, TEXT, Part, spellings, trigger
from kvrelay_coordinator.output.cursor import Cursor, Reading
from kvrelay_coordinator.output.keyed import KeyedReader
from kvrelay_coordinator.output.values import ValueReader
from kvrelay_coordinator.output.writer import Writer

_LINE_BREAKS = re.compile(r"\n+")


class AnswerReader:
    """Tells a writer what an answer holds. What only looks like the start of a call stays text.

    Each private method reads one part, and gives the part that comes next, or None once the text has ended.
    """

    def __init__(
        self, cursor: Cursor, writer: Writer, output: OutputFormat, form: AnswerForm, schemas: Mapping[str, str]
    ) -> None:
        """`schemas` has each declared tool's parameters, as JSON."""
        self._cursor, self._writer, self._output, self._form, self._schemas = cursor, writer, output, form, schemas
        # A call is tried first, since a tool's name may start as the marker of text does. Then the longest joint.
        self._joints = sorted(form.joints, key=lambda joint: (joint.target != NAME, -len(joint.spelling)))
        self._triggers = list({trigger(joint.spelling) for joint in form.joints if joint.source == TEXT} - {""})
        self._wraps_text = bool(spellings(form, START, TEXT))
        self._has_late_ids = any(ID_BLANK in spelling for spelling in spellings(form, ARGUMENTS, END))
        self._tool = ""

    def read(self) -> Reading[None]:
        # A model may open the block although the template already has.
        if (yield from self._takes_reasoning_start()) or self._output.reasoning_open:
            yield from self._reasoning()
        # MiniMax-M3 says that it will not reason by closing the block at once.
        elif self._output.reasoning_end and (yield from self._cursor.take_spelling(self._output.reasoning_end)):
            yield from self._cursor.run(_LINE_BREAKS, lambda _: None)
        readers = {START: self._start, TEXT: self._text, ARGUMENTS: self._call}
        readers[END] = self._start if self._wraps_text else self._text
        part: Part | None = TEXT if self._form.text_open else START
        while part:
            part = yield from readers[part]()

    def _takes_reasoning_start(self) -> Reading[bool]:
        start = self._output.reasoning_start
        return bool(start) and (yield from self._cursor.take_spelling(start))

    def _reasoning(self) -> Reading[None]:
        self._writer.is_reasoning = True
        yield from self._cursor.run(_LINE_BREAKS, lambda _: None)
        yield from self._cursor.through(self._output.reasoning_end, self._writer.reasoning)
        self._writer.is_reasoning = False
        yield from self._cursor.run(_LINE_BREAKS, lambda _: None)

    def _start(self) -> Reading[Part | None]:
        """Where text has a marker of its own, more reasoning may come, and a marker that is cut off is no text."""
        while self._wraps_text and (yield from self._takes_reasoning_start()):
            yield from self._reasoning()
        if part := (yield from self._follow(START)):
            return part
        return None if self._wraps_text and self._cursor.was_cut_off else TEXT

    def _text(self) -> Reading[Part | None]:
        while found := (yield from self._cursor.up_to(self._triggers, self._writer.text)):
            if part := (yield from self._follow(TEXT)):
                return part
            if self._wraps_text and self._cursor.was_cut_off:
                break
            self._writer.text(found)
            self._cursor.skip(len(found))
        return None

    def _call(self) -> Reading[Part | None]:
        """A call's id goes out with its name, so a call whose id comes after its arguments is held until then."""
        cursor, writer, tool = self._cursor, self._writer, self._tool
        held: list[str] = []
        if not self._has_late_ids:
            writer.start_call(tool, cursor.model_id)
        cursor.model_id = ""
        is_complete = yield from self._arguments(held.append if self._has_late_ids else writer.arguments)
        cursor.was_cut_off = cursor.ended and not is_complete
        part = None if cursor.was_cut_off else (yield from self._follow(ARGUMENTS))
        if self._has_late_ids:
            writer.start_call(tool, cursor.model_id)
            writer.arguments("".join(held))
        if is_complete:
            writer.end_call()
        return None if cursor.was_cut_off else part or TEXT

    def _arguments(self, emit: Callable[[str], object]) -> Reading[bool]:
        if self._form.HasField("keyed"):
            return KeyedReader(self._cursor, self._form, self._schemas[self._tool], emit).arguments()
        return ValueReader(self._cursor, self._form.notation, emit).arguments()

    def _follow(self, source: Part) -> Reading[Part | None]:
        """Steps over the joint that comes next, and gives the part that it leads to. None if no joint comes."""
        for joint in self._joints:
            if joint.source != source:
                continue
            if joint.target == NAME:
                if (yield from self._cursor.attempt(self._call_head(joint.spelling))):
                    return ARGUMENTS
            elif (yield from self._cursor.take_spelling(joint.spelling)):
                if joint.target == TEXT:
                    yield from self._cursor.take(joint.spelling[len(joint.spelling.rstrip()) :])
                return joint.target
        return None

    def _call_head(self, spelling: str) -> Reading[bool]:
        """Steps over a joint, a declared tool's name, and all up to the tool's arguments."""
        cursor = self._cursor
        if not (yield from cursor.take_spelling(spelling)):
            return False
        yield from cursor.gap()
        word = yield from cursor.peek_word()
        # What follows a name may have a name's characters too, as in `name:0`.
        for length in range(len(word), 0, -1):
            if word[:length] in self._schemas and (yield from cursor.attempt(self._after_name(length))):
                self._tool = word[:length]
                return True
        if cursor.ended and (yield from cursor.attempt(self._ends_after(len(word)), keep=False)):
            cursor.was_cut_off |= any(name.startswith(word) for name in self._schemas)
        return False

    def _ends_after(self, length: int) -> Reading[bool]:
        self._cursor.skip(length)
        return not (yield from self._cursor.peek())

    def _after_name(self, name_length: int) -> Reading[bool]:
        self._cursor.skip(name_length)
        for joint in self._joints:
            if joint.source == NAME and (yield from self._cursor.attempt(self._head(joint.spelling))):
                return True
        return False

    def _head(self, spelling: str) -> Reading[bool]:
        """Steps over the spelling if the arguments start after it."""
        cursor, keyed = self._cursor, self._form.keyed
        if (yield from cursor.take_spelling(spelling)):
            for start in (keyed.first_key, keyed.empty) if self._form.HasField("keyed") else ("{",):
                if (yield from cursor.attempt(cursor.take_spelling(start), keep=False)):
                    return True
        return False
