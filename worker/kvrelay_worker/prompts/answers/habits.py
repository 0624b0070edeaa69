"""What models write although their templates never render it, and which therefore cannot be learnt."""

from collections.abc import Iterator

from kvrelay.v1.worker_pb2 import AnswerForm
from kvrelay_common.answer_forms import ARGUMENTS, END, NAME, NAMED_FORMS, START, TEXT, Part, spellings

_Joint = tuple[Part, Part, str]

# For templates that drop earlier reasoning, but mention its markers.
_REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
# One family's models write all the variants of these named forms, whichever their template shows.
_WITH_VARIANTS = ("llama3", "mistral", "mistral_json")

_APRIEL_TEXT = ("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]")
_HARMONY_TEXT = "<|channel|>final<|message|>"
_HARMONY_TYPES = ("", " json", " <|constrain|>json", "<|constrain|>json")
# gpt-oss names a call's recipient before or after its channel, and may speak in the commentary channel before a call.
_HARMONY: tuple[_Joint, ...] = (
    (START, TEXT, "<|channel|>commentary<|message|>"),
    (START, TEXT, "<|channel|>final <|constrain|>json<|message|>"),
    (START, NAME, "<|channel|>commentary to=functions."),
    (START, NAME, "<|channel|>analysis to=functions."),
    *(
        (NAME, ARGUMENTS, f"{channel}{kind}<|message|>")
        for channel in ("", "<|channel|>commentary")
        for kind in _HARMONY_TYPES
    ),
)


def reasoning_markers(source: str) -> tuple[str, str]:
    """The first known pair that a template's source mentions, or else two empty strings."""
    return next((pair for pair in _REASONING_MARKERS if any(marker in source for marker in pair)), ("", ""))


def joints(form: AnswerForm, name: str, source: str) -> Iterator[_Joint]:
    """More joints for a form that was learnt from the template `source`. `name` is its `tool_form`."""
    if _APRIEL_TEXT[0] in source:
        yield TEXT, END, _APRIEL_TEXT[1]
    if name in _WITH_VARIANTS:
        yield from ((joint.source, joint.target, joint.spelling) for joint in NAMED_FORMS[name].joints)
    if name and _HARMONY_TEXT in spellings(form, START, TEXT) and not form.HasField("keyed"):
        yield from _HARMONY
