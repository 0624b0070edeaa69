"""What a worker's grammar and a coordinator's parser must agree on when they read an AnswerForm.

A form is a small graph. Its nodes are the parts of an answer (text, a tool's name, its arguments), and each joint holds
what the model writes to get from one part to the next.
"""

import hashlib
import re
from typing import TypeAlias

from kvrelay.v1.worker_pb2 import AnswerForm, KeyedArguments, Notation

Part: TypeAlias = AnswerForm.Part.ValueType
START, TEXT, END = AnswerForm.PART_START, AnswerForm.PART_TEXT, AnswerForm.PART_END
NAME, ARGUMENTS = AnswerForm.PART_NAME, AnswerForm.PART_ARGUMENTS

# The blanks in a spelling, which the model fills in.
NAME_BLANK, ID_BLANK, INDEX_BLANK, KEY_BLANK = "⟨name⟩", "⟨id⟩", "⟨index⟩", "⟨key⟩"
BLANK = re.compile(r"(⟨\w+⟩)")
# What looks like a token with a special meaning, be it one in the vocabulary or not.
MARKER = re.compile(r"\]<\]\w+\[>\[|<[^<>\s⟨]+>|\[/?[A-Z_][A-Z_ ]*\]")
# A grammar allows, and a parser looks past, at most this much white space between the pieces of a joint.
MAX_GAP = 16
# What a model may write for a call's id.
MODEL_ID = "[a-zA-Z0-9_-]{1,64}"
# Templates print Python's spelling of these, so models learn it.
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
# The `tool_form` of a form that has no name.
LEARNT = "learnt"

_PIECE = re.compile(rf'{MARKER.pattern}|⟨\w+⟩|"\w+"|\w+|.', re.DOTALL)
_WITH_MODEL_ID = re.compile(rf"[a-z]+_[0-9a-f]{{24}}_({MODEL_ID})")
_BRACE_AFTER_TEXT = re.compile(r"(?<=\S)\s*\{")


def pieces(spelling: str) -> list[str]:
    """Cuts a spelling into markers, blanks, words and single characters."""
    return _PIECE.findall(spelling)


def trigger(spelling: str) -> str:
    """The start of a joint that tells it from free text: up to its first marker, or else up to the call's own JSON."""
    head = BLANK.split(spelling)[0].lstrip()
    if marker := MARKER.search(head):
        return head[: marker.end()]
    return re.sub(r':\s*"$', "", _BRACE_AFTER_TEXT.split(head)[0]).rstrip()


def value_enders(keyed: KeyedArguments) -> str:
    """The characters that can follow a quoted value. Templates do not escape quotes, so only these show its end."""
    return "".join((marks.after + rest)[:1] for marks in keyed.marks for rest in (keyed.next_key, keyed.end))


def call_id(seed: str, model_id: str) -> str:
    """A call's id for the client. It is unique whatever the model wrote, and carries that for `id_for_template`."""
    unique = f"call_{hashlib.sha256(seed.encode()).hexdigest()[:24]}"
    return f"{unique}_{model_id}" if re.fullmatch(MODEL_ID, model_id) else unique


def id_for_template(client_id: str) -> str:
    """The id that the model gave a call, if it gave one, so that the call renders as it was written."""
    match = _WITH_MODEL_ID.fullmatch(client_id)
    return match[1] if match else client_id


def joint(source: Part, target: Part, spelling: str) -> AnswerForm.Joint:
    return AnswerForm.Joint(source=source, target=target, spelling=spelling)


def spellings(form: AnswerForm, source: Part, target: Part) -> list[str]:
    """Each way from one part to another."""
    return [joint.spelling for joint in form.joints if (joint.source, joint.target) == (source, target)]


def _form(opening: str, heads: list[str], closings: list[str], *, between: str = "", end: str = "") -> AnswerForm:
    """A form whose calls may follow text. `between` leads from one call's closing to the next name."""
    joints = [joint(START, NAME, opening), joint(TEXT, NAME, opening)]
    joints += (joint(NAME, ARGUMENTS, head) for head in heads)
    joints += (joint(ARGUMENTS, NAME, closing + (between or f"\n{opening}")) for closing in closings)
    joints += (joint(ARGUMENTS, END, closing + end) for closing in closings)
    return AnswerForm(joints=joints, notation=Notation(item_separator=", ", key_separator=": "))


def _named_forms() -> dict[str, AnswerForm]:
    qwen_xml = _form("<tool_call>\n<function=", [">\n"], ["\n</tool_call>"])
    qwen_xml.notation.kind = Notation.KIND_PYTHON
    marks = KeyedArguments.Marks(types=JSON_TYPES, before=">\n", after="\n</parameter>")
    qwen_xml.keyed.CopyFrom(
        KeyedArguments(
            first_key="<parameter=", next_key="\n<parameter=", marks=[marks], end="\n</function>", empty="</function>"
        )
    )
    gemma4 = _form("<|tool_call>call:", [""], ["<tool_call|>"], between="<|tool_call>call:")
    gemma4.notation.CopyFrom(Notation(kind=Notation.KIND_MARKED, item_separator=",", key_separator=":", quote='<|"|>'))
    # Llama 3 often repeats the "type" of the tool's definition.
    openings = [
        tag + start for tag in ("", "<|python_tag|>") for start in ('{"name": "', '{"type": "function", "name": "')
    ]
    llama3 = AnswerForm(
        joints=[
            *(joint(START, NAME, opening) for opening in openings),
            joint(NAME, ARGUMENTS, '", "parameters": '),
            joint(ARGUMENTS, END, "}"),
        ],
        notation=Notation(item_separator=", ", key_separator=": "),
    )
    arguments, with_id = '", "arguments": ', f', "id": "{ID_BLANK}"}}'
    return {
        "hermes": _form('<tool_call>\n{"name": "', [arguments], ["}\n</tool_call>"]),
        "qwen_xml": qwen_xml,
        "llama3": llama3,
        "gemma4": gemma4,
        "mistral": _form("[TOOL_CALLS]", ["[ARGS]", f"[CALL_ID]{ID_BLANK}[ARGS]"], [""], between="[TOOL_CALLS]"),
        "mistral_json": _form('[TOOL_CALLS][{"name": "', [arguments], ["}", with_id], between=', {"name": "', end="]"),
    }


# The forms that `OutputFormat.tool_form` can name, for peers that do not know `OutputFormat.form`.
NAMED_FORMS = _named_forms()
