"""Reads an answer from top to bottom: reasoning, which can only come first, then text and calls."""

import re
from collections.abc import Mapping

from kvrelay.v1 import worker_pb2
from kvrelay_common.tool_forms import FORMS, ToolForm
from kvrelay_coordinator.output.calls import READERS
from kvrelay_coordinator.output.cursor import Cursor, Reading
from kvrelay_coordinator.output.writer import Writer

_LINE_BREAKS = re.compile(r"\n+")


def read_answer(
    cursor: Cursor, writer: Writer, output: worker_pb2.OutputFormat, schemas: Mapping[str, str]
) -> Reading[None]:
    """`schemas` has each declared tool's parameters, as JSON."""
    if output.reasoning_end:
        yield from _reasoning(cursor, writer, output)
    if not output.tool_form:
        yield from cursor.until("", writer.text)
        return
    form = FORMS[output.tool_form]
    if form.bare:
        yield from _calls(cursor, writer, form, schemas)
    while (yield from cursor.until(form.opener, writer.text)):
        # A bare form's opener is a control token and no part of the text.
        if not (yield from _calls(cursor, writer, form, schemas)) and not form.bare:
            writer.text(form.opener)


def _reasoning(cursor: Cursor, writer: Writer, output: worker_pb2.OutputFormat) -> Reading[None]:
    # A model may open the block although the template already has.
    if (yield from _skip(cursor, output.reasoning_start)) or output.reasoning_open:
        writer.is_reasoning = True
        yield from cursor.run(_LINE_BREAKS, lambda _: None)
        yield from cursor.until(output.reasoning_end, writer.reasoning)
        writer.is_reasoning = False
        yield from cursor.run(_LINE_BREAKS, lambda _: None)


def _calls(cursor: Cursor, writer: Writer, form: ToolForm, schemas: Mapping[str, str]) -> Reading[bool]:
    """What one opener brings. False, with nothing read, if that is no call."""
    if not (yield from _call(cursor, writer, form, schemas, "[" * form.listed)):
        return False
    while form.listed and (yield from _call(cursor, writer, form, schemas, ",")):
        pass
    if form.closer and not (yield from _skip(cursor, form.closer)) and cursor.ended:
        yield from cursor.gap()
        if form.listed and (yield from cursor.take(",")):
            yield from cursor.until("", lambda _: None)
        cursor.drop_start_of(form.closer)
    return True


def _call(cursor: Cursor, writer: Writer, form: ToolForm, schemas: Mapping[str, str], lead: str) -> Reading[bool]:
    reader = READERS[form.name]
    cursor.mark()
    name = (yield from reader.head(cursor)) if not lead or (yield from cursor.take_spaced(lead)) else None
    if name is None or name not in schemas:
        cursor.rewind()
        return False
    cursor.commit()
    writer.start_call(name)
    yield from reader.body(cursor, writer, schemas[name])
    return True


def _skip(cursor: Cursor, marker: str) -> Reading[bool]:
    """Steps over a gap and the marker, or over nothing."""
    cursor.mark()
    if marker and (yield from cursor.take_spaced(marker)):
        cursor.commit()
        return True
    cursor.rewind()
    return False
