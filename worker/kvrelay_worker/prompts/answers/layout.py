"""The grammar of a whole answer: reasoning, then calls, constrained text or free text, joined as its form says.

It accepts only what the coordinator's parser reads the same way.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from kvrelay.v1.worker_pb2 import AnswerForm, OutputFormat
from kvrelay_common.answer_forms import ARGUMENTS, END, NAME, NAME_BLANK, START, TEXT, Part, pieces, spellings, trigger
from kvrelay_worker.prompts.answers.lark import ANY, GAP, Lark, either, quoted, without

# What may stand before a marker, and between reasoning and an answer.
_BREAK = r"/[ \n]{0,2}/"
_LINE_BREAKS = r"/\n{0,2}/"


@dataclass(frozen=True)
class Calls:
    """The calls that an answer may make."""

    # An expression for each tool's arguments, by the tool's name.
    arguments: Mapping[str, str]
    required: bool
    parallel: bool


def has_bare_calls(form: AnswerForm) -> bool:
    """Whether a call starts as a JSON answer does."""
    return any(spelling.lstrip().startswith(("{", "[{")) for spelling in spellings(form, START, NAME))


class Layout:
    """Writes the start rule of one grammar."""

    def __init__(self, lark: Lark, output: OutputFormat, calls: Calls | None) -> None:
        self._lark, self._output, self._form, self._calls = lark, output, output.form, calls
        self._is_wrapped = bool(spellings(self._form, START, TEXT))
        # A name in quotes is one lexeme, as it is in JSON.
        into_name = [joint.spelling for joint in self._form.joints if joint.target == NAME]
        heads = spellings(self._form, NAME, ARGUMENTS)
        is_quoted = all(s.endswith('"') for s in into_name) and all(head.startswith('"') for head in heads)
        self._quote = '"' if is_quoted else ""
        self._from_name = self._call_sequence(calls) if calls else ""

    def answer(self, constrained: str) -> str:
        """`constrained` is an expression for the answer's text. It is empty if the text is free."""
        is_free = not constrained and not (self._calls and self._calls.required)
        answer = self._lark.rule(self._free() if is_free else self._bound(constrained))
        output, lark = self._output, self._lark
        if not output.reasoning_end:
            return answer
        reasoning = lark.following(without(output.reasoning_end), output.reasoning_end, lead=output.reasoning_end)
        space = "" if is_free or self._is_wrapped else _LINE_BREAKS
        if output.reasoning_open:
            return f"{reasoning} {space} {answer}"
        before = GAP if is_free else _BREAK
        options = [f"{self._opening(output.reasoning_start, before)} {reasoning}"]
        if not self._is_wrapped:  # A model may close the block without opening it.
            options.append(self._opening(output.reasoning_end, before))
        return f"({either(options)} {space})? {answer}"

    def _joints(self, source: Part, target: Part) -> list[str]:
        """The ways between two parts that this answer can take."""
        found = spellings(self._form, source, target)
        if target == END:
            return found
        usable = [spelling for spelling in found if not self._lark.has_end_token(spelling)]
        if target == NAME:
            return [spelling.removesuffix(self._quote) for spelling in usable] if self._calls else []
        return usable

    def _call_sequence(self, calls: Calls) -> str:
        """From the first tool's name to the end of the answer."""
        lark, quote = self._lark, self._quote
        heads = [head.removeprefix(quote) for head in spellings(self._form, NAME, ARGUMENTS)]
        options = []
        for name, arguments in calls.arguments.items():
            head = lark.rule(either([lark.spelled(head, {NAME_BLANK: name}) for head in heads]))
            options.append(f"{lark.spelled(quote + name + quote)} {head} {arguments}")
        call = lark.rule(either(options))
        to_next = either([lark.spelled(spelling) for spelling in self._joints(ARGUMENTS, NAME)])
        more = f"({to_next} {call})*" if to_next and calls.parallel else ""
        endings = [lark.spelled(spelling) for spelling in self._joints(ARGUMENTS, END)]
        if not calls.required:
            endings += (f"{lark.spelled(s)} {lark.lexeme(self._text())}" for s in self._joints(ARGUMENTS, TEXT))
        return lark.rule(f"{call} {more} {either(endings)}")

    def _opening(self, spelling: str, space: str = _BREAK) -> str:
        """A spelling at the answer's start, where models differ in the white space that they put first."""
        spelling = spelling.lstrip()
        if self._is_wrapped:
            return f"{_BREAK} {self._lark.spelled(spelling)}"
        return self._lark.following(space, spelling)

    def _bound(self, constrained: str) -> str:
        """Calls with no text, or text that fits a constraint."""
        lark, options = self._lark, []
        entries = self._joints(START, NAME)
        if self._form.text_open:
            closings = self._joints(TEXT, START) or self._joints(TEXT, END)
            entries = self._joints(TEXT, NAME) or [closing + entry for closing in closings for entry in entries]
        for spelling in entries:
            # Beside a JSON answer, a bare call must be cut into the same lexemes.
            is_bare = spelling.startswith(("{", "[{"))
            options.append(f"{lark.spelled(spelling) if is_bare else self._opening(spelling)} {self._from_name}")
        if constrained and not (self._calls and self._calls.required):
            openings = [] if self._form.text_open else [self._opening(s) for s in self._joints(START, TEXT)]
            endings = either([lark.spelled(spelling) for spelling in self._joints(TEXT, END)])
            options.append(f"{either(openings)} {constrained} {endings and f'({endings})?'}")
        return either(options)

    def _free(self) -> str:
        """Free text, and calls."""
        if self._is_wrapped:
            return self._wrapped_text() if self._form.text_open else self._wrapped_start()
        known = set(self._triggers())
        anchored = [spelling.lstrip() for spelling in self._joints(START, NAME) if trigger(spelling) not in known]
        options = []
        starts = [quoted(marker) for marker in (self._output.reasoning_start, self._output.reasoning_end) if marker]
        for spelling in anchored:
            lead = trigger(spelling)
            # The parser looks past white space between the pieces, and so must the text that is to be no call.
            starts.append(f" {GAP} ".join(quoted(piece) for piece in pieces(lead) if not piece.isspace()))
            if self._lark.starts_with_token(spelling):
                options.append(f"{self._opening(spelling, GAP)} {self._from_name}")
            else:
                first = self._lark.lexeme(f"{GAP} {starts[-1]}")
                options.append(f"{first} {self._lark.spelled(spelling[len(lead) :])} {self._from_name}")
        text = self._text(*(rf"~(/\n*/ {GAP} {start} {ANY})" for start in starts))
        return either([*options, self._after_text(text)])

    def _wrapped_start(self) -> str:
        def options() -> str:
            calls = [f"{self._opening(spelling)} {self._from_name}" for spelling in self._joints(START, NAME)]
            openings = either([self._opening(spelling) for spelling in self._joints(START, TEXT)])
            return either([*calls, openings and f"{openings} {self._wrapped_text()}"])

        return self._lark.recursive("start", options)

    def _wrapped_text(self) -> str:
        return self._lark.recursive("text", lambda: self._after_text(self._text()))

    def _triggers(self) -> list[str]:
        return list(dict.fromkeys(trigger(joint.spelling) for joint in self._form.joints if joint.source == TEXT))

    def _text(self, *conditions: str) -> str:
        """A lexeme's body for text in which no joint starts."""
        return f"({' & '.join([ANY, *map(without, self._triggers()), *conditions])})"

    def _after_text(self, text: str) -> str:
        """The text, and each way in which an answer may go on from it."""
        options = [self._lark.lexeme(text)]
        for target in (NAME, START, END):
            for spelling in self._joints(TEXT, target):
                rest = {NAME: self._from_name, END: ""}[target] if target != START else self._wrapped_start()
                options.append(f"{self._lark.following(text, spelling.lstrip())} {rest}")
        return either(options)
