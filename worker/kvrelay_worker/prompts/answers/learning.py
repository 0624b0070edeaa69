"""Learns from a chat template how its model writes reasoning, text and calls.

The template renders turns made of sentinels, and whatever it puts between two sentinels is a joint of the form.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.v1.worker_pb2 import AnswerForm
from kvrelay_common import answer_forms
from kvrelay_common.answer_forms import ARGUMENTS, END, NAME, NAMED_FORMS, START, TEXT, Part, joint, spellings, trigger
from kvrelay_worker.prompts.answers import habits, learn_arguments
from kvrelay_worker.prompts.answers.probes import (
    IDS,
    NAMES,
    SAID,
    THOUGHT,
    Probes,
    between,
    common_end,
    last_marker,
    squeezed,
    through_first_marker,
)
from kvrelay_worker.prompts.template import Template

_CALL = learn_arguments.ARGUMENTS
_MAX_MARKER = 64


@dataclass(frozen=True)
class AnswerFormat:
    """How a model writes its answers. It holds for every prompt of one template, and must not be changed."""

    form: AnswerForm
    # The markers around reasoning. Both are empty if the model has none.
    reasoning_start: str = ""
    reasoning_end: str = ""
    # An answer is a series of messages, and `reasoning_end` includes the header of the next one.
    has_channels: bool = False
    # The form's name in NAMED_FORMS, or else LEARNT. Empty if the template writes no calls that can be read.
    tool_form: str = ""

    @property
    def writes_calls(self) -> bool:
        return bool(self.tool_form)

    @property
    def wraps_text(self) -> bool:
        """Whether text starts with a marker."""
        return bool(spellings(self.form, START, TEXT))

    def described(self) -> "AnswerFormat":
        """The format of a model that was told in its prompt to write Hermes' calls inside its text."""
        form = AnswerForm()
        form.CopyFrom(NAMED_FORMS["hermes"])
        own = [joint for joint in self.form.joints if not {joint.source, joint.target} & {NAME, ARGUMENTS}]
        if openings := spellings(self.form, START, TEXT):
            form.joints[0].spelling = openings[0] + form.joints[0].spelling
        form.joints.extend(own)
        return replace(self, form=form, tool_form=answer_forms.LEARNT if own else "hermes")

    def for_prompt(self, prompt: str) -> "AnswerFormat":
        """The format with the markers of the block that a prompt opens, such as `<think_fast>` for `<think>`."""
        opened, usual = last_marker(prompt[-_MAX_MARKER:]), self.reasoning_start
        if usual and self.reasoning_end == f"</{usual[1:]}" and opened.startswith(usual[:-1]):
            return replace(self, reasoning_start=opened, reasoning_end=f"</{opened[1:]}")
        return self

    def is_reasoning_open(self, prompt: str) -> bool:
        return bool(self.reasoning_start) and prompt.rstrip().endswith(self.reasoning_start)

    def is_text_open(self, prompt: str) -> bool:
        return any(prompt.endswith(opening) for opening in spellings(self.form, START, TEXT))

    def may_reason(self, prompt: str) -> bool:
        """False if the template has turned reasoning off, by closing the block or by opening the text itself."""
        is_closed = not self.has_channels and prompt.rstrip().endswith(self.reasoning_end)
        return bool(self.reasoning_end) and not is_closed and not self.is_text_open(prompt)

    def closing(self) -> str:
        """What ends a block of reasoning that the model has not ended itself."""
        return self.reasoning_end if self.wraps_text else f"\n{self.reasoning_end}"

    def before_answer(self, prompt: str) -> str:
        """What must follow the prompt so that the model is inside its answer's text."""
        opening = "" if self.is_text_open(prompt) else next(iter(spellings(self.form, START, TEXT)), "")
        own = self.for_prompt(prompt)
        return own.closing() + (opening or "\n\n") if own.is_reasoning_open(prompt) else opening


def learn(template: Template, variables: Mapping[str, Any] | None = None) -> AnswerFormat:
    """The format that the template implies with these variables. A template that shows nothing gives plain text."""
    probes = Probes(template, variables or {})
    start, end = _learn_reasoning(probes) or habits.reasoning_markers(template.source)
    has_channels = bool(end) and probes.header.rstrip().endswith(end.removeprefix(through_first_marker(end)) or end)
    learner = _Learner(probes, start, end)
    learner.learn_text(has_channels=has_channels)
    writes_calls = learner.learn_calls()
    form = learner.form
    name = _name(form) if writes_calls else ""
    if name in NAMED_FORMS and not spellings(NAMED_FORMS[name], ARGUMENTS, NAME):
        # An older coordinator would take a second call for text.
        for spelling in spellings(form, ARGUMENTS, NAME):
            form.joints.remove(joint(ARGUMENTS, NAME, spelling))
    for source, target, spelling in habits.joints(form, name, template.source):
        learner.add(source, target, spelling)
    return AnswerFormat(form, start, end, has_channels, name)


def _learn_reasoning(probes: Probes) -> tuple[str, str] | None:
    """The markers around reasoning, if the template renders it."""
    opening, closings = "", []
    for sentinel, calls, said in ((SAID, (), SAID), (NAMES[0], (_CALL,), "")):
        text = probes.turn(*calls, said=said, thought=THOUGHT)
        if (closing := between(text, THOUGHT, sentinel)) is None:
            continue
        prompted = probes.prompt.removeprefix(probes.header).strip()
        if prompted in closing or not probes.prompt.startswith(probes.header):
            prompted = ""
        opening = opening or text.partition(THOUGHT)[0].strip() or prompted or last_marker(probes.header)
        closings.append(closing)
        # What a turn without reasoning has before the same sentinel is not part of the end marker.
        for reasons in (True, False):
            plain = (between(probes.turn(*calls, said=said, reasons=reasons), "", sentinel) or "").strip()
            if plain and (end := closing.strip().removesuffix(plain).strip()) not in ("", closing.strip()):
                return (opening, end) if opening else None
    end = through_first_marker(closings[0]).strip() if closings else ""
    return (opening, end) if opening and end else None


class _Learner:
    """Adds the joints that the probes show to a form."""

    def __init__(self, probes: Probes, reasoning_start: str, reasoning_end: str) -> None:
        self.form = AnswerForm()
        self._probes, self._reasoning_start, self._reasoning_end = probes, reasoning_start, reasoning_end
        self._text_ending = probes.last_turn(said=SAID).partition(SAID)[2].rstrip()

    def add(self, source: Part, target: Part, spelling: str) -> None:
        """Adds a joint with its blanks, unless the form has it already."""
        spelling = re.sub("|".join(IDS), answer_forms.ID_BLANK, spelling)
        spelling = re.sub("|".join(NAMES), answer_forms.NAME_BLANK, spelling)
        spelling = "".join(re.sub(r'^("?)\d("?)$', r"\1⟨index⟩\2", piece) for piece in answer_forms.pieces(spelling))
        if spelling not in spellings(self.form, source, target):
            self.form.joints.append(joint(source, target, spelling))

    def learn_text(self, *, has_channels: bool) -> None:
        """Learns the markers around text, if it has any."""
        opening = self._opening(self._probes.turn(said=SAID), SAID)
        if not opening or not opening.strip():
            return
        self.add(START, TEXT, opening)
        if ending := _without_turn_end(self._text_ending):
            self.add(TEXT, END, ending)
        if has_channels:
            self.add(TEXT, START, self._reasoning_end)

    def learn_calls(self) -> bool:
        """False, with nothing added, if the template writes no calls that can be read."""
        probes, is_wrapped = self._probes, bool(self.form.joints)
        arguments = learn_arguments.learn_arguments(probes)
        opening = self._opening(probes.turn(_CALL), NAMES[0])
        if not arguments or opening is None or not (is_wrapped or trigger(opening)):
            return False
        self.form.notation.CopyFrom(arguments.notation)
        if arguments.keyed:
            self.form.keyed.CopyFrom(arguments.keyed)
        self.add(START, NAME, opening)
        self.add(NAME, ARGUMENTS, arguments.head)
        if (to_next := between(probes.turn(_CALL, _CALL), arguments.sample, NAMES[1])) is not None:
            self.add(ARGUMENTS, NAME, to_next)
        ending = self._learn_endings(arguments.sample, to_next)

        with_text = probes.turn(_CALL, said=SAID)
        after_text, aside = between(with_text, SAID, NAMES[0]), self._opening(with_text, SAID)
        # gpt-oss's template takes text beside a call for reasoning.
        if after_text is not None and not (is_wrapped and aside is None) and self._ends_text(after_text):
            if is_wrapped and aside:
                self.add(START, TEXT, aside)
            if not self._reasoning_end or not after_text.startswith(self._reasoning_end):
                self.add(TEXT, NAME, after_text)
        elif between(with_text, arguments.sample, SAID) == ending:
            self.add(ARGUMENTS, TEXT, ending)
        # A model may say something before a call, though its template leaves that out. Bare JSON could be any text.
        known = {squeezed(spelling) for spelling in spellings(self.form, TEXT, NAME)}
        if not is_wrapped and self._ends_text(opening) and squeezed(spellings(self.form, START, NAME)[0]) not in known:
            self.add(TEXT, NAME, opening)
        return True

    @staticmethod
    def _ends_text(spelling: str) -> bool:
        return trigger(spelling)[:1] not in ("", "{") and trigger(spelling) != "["

    def _learn_endings(self, sample: str, to_next: str | None) -> str:
        """Adds what the model may write between its last arguments and its end token, and gives the shortest way."""
        endings = []
        for calls in ([_CALL], [_CALL, _CALL])[: 1 if to_next is None else 2]:
            ending = self._probes.last_turn(*calls).rpartition(sample)[2].rstrip()
            if self._text_ending and self._text_ending in ending:
                ending = ending.partition(self._text_ending)[0] + self._text_ending
            turn_end = self._turn_end(ending, to_next or "")
            endings.append(ending.removesuffix(turn_end).rstrip())
            if rest := _without_turn_end(turn_end):
                endings.append(ending.removesuffix(turn_end) + rest)
        # Apriel's template gives a call its id only once the result is there.
        if (closer := last_marker(endings[0])) and (lead := between(self._probes.turn(_CALL), sample, closer)):
            endings.append(lead + closer)
        for ending in endings:
            self.add(ARGUMENTS, END, ending)
        return endings[0]

    def _turn_end(self, ending: str, to_next: str) -> str:
        """The part of what follows the last call that ends the turn, and not the calls."""
        if re.search(r"\w", shared := common_end(ending, self._text_ending)):
            return shared
        marker = last_marker(ending)
        if self._text_ending:  # a turn of calls has an end token of its own, or none
            return "" if marker in to_next else marker
        return marker if self._probes.after_text().startswith(marker) else ""

    def _opening(self, turn: str, sentinel: str) -> str | None:
        """What leads up to the sentinel, after any empty block of reasoning. None if it is inside such a block."""
        text = between(turn, "", sentinel)
        if text is None or not self._reasoning_end:
            return text
        if self._reasoning_end in text:
            return text.partition(self._reasoning_end)[2]
        return None if self._reasoning_start in text else text


def _without_turn_end(ending: str) -> str:
    """The ending without its last marker, which is the end token. An ending with no marker is one as a whole."""
    marker = last_marker(ending)
    return ending.removesuffix(marker).rstrip() if marker else ""


def _name(form: AnswerForm) -> str:
    """The name under which an older coordinator reads the same calls."""

    def ways(form: AnswerForm, source: Part, target: Part) -> set[str]:
        return set(map(squeezed, spellings(form, source, target)))

    for name, named in NAMED_FORMS.items():
        steps = ((START, NAME), (NAME, ARGUMENTS), (ARGUMENTS, END))
        if (
            all(ways(form, *step) & ways(named, *step) for step in steps)
            and not spellings(form, START, TEXT)
            and (form.notation.kind, form.notation.quote) == (named.notation.kind, named.notation.quote)
            and form.keyed.marks == named.keyed.marks
        ):
            return name
    return answer_forms.LEARNT
