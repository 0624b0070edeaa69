"""A Transcript settles the same answer however its bytes are cut into tokens."""

import itertools
import json
import time
import timeit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.worker_pb2 import OutputFormat, Token
from kvrelay_common.answer_forms import NAMED_FORMS
from kvrelay_coordinator.output import Transcript

TYPES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"$ref": "#/$defs/o"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [pb.Tool(name="f", parameters_json=json.dumps({"properties": TYPES, "$defs": {"o": {"type": "object"}}}))]
THINK = {"reasoning_start": "<think>", "reasoning_end": "</think>"}
ARGUMENTS = '{"s": "é } \\" </tool_call> \\\\", "o": {"a": [{}]}}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA3 = f'{{"name": "f", "parameters": {ARGUMENTS}}}'
GEMMA4 = '<|tool_call>call:f{n:12,o:{a:[{},None]},s:<|"|>é } "<|"|>}<tool_call|>'
MISTRAL = f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}"
LISTED = f'{{"name": "f", "arguments": {ARGUMENTS}, "id": "a1b2c3d4e"}}'
repeatable = settings(derandomize=True, deadline=None, max_examples=150)


def xml(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def stream(pieces, stop=(), seed="seed", n_indent=0, **output):
    """One delta for each token fed and one for the finish, whether it stopped, and whether it called."""
    transcript, deltas, stopped = Transcript(OutputFormat(**output), stop, TOOLS, seed, n_indent), [], False
    for piece in pieces:
        deltas.append(pb.Delta())
        if stopped := transcript.feed(piece if isinstance(piece, Token) else Token(piece=piece), deltas[-1]):
            break
    deltas.append(pb.Delta())
    transcript.finish(deltas[-1])
    return deltas, stopped, transcript.called_tools


def assemble(pieces, stop=(), **output):
    """Joins the deltas as a client does: text, reasoning, each call's arguments, and whether a call is complete."""
    deltas, _, called = stream(pieces, stop, **output)
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        is_first = call.index == len(calls)
        assert (bool(call.id), call.name) == (is_first, "f" * is_first)
        calls += [""] * is_first
        calls[call.index] += call.arguments
    return "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), calls, called


def single_bytes(text):
    return [bytes([byte]) for byte in text.encode()]


def parse(text, stop=(), **output):
    whole = assemble([text.encode()], stop, **output)
    assert assemble(single_bytes(text), stop, **output) == whole
    return whole


def cut(data, draw):
    edges = sorted(draw(st.sets(st.integers(0, len(data)))) | {0, len(data)})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def test_a_character_streams_whole():
    deltas, _, _ = stream(single_bytes("a🙂"))
    assert [delta.text for delta in deltas] == ["a", "", "", "", "🙂", ""]


@repeatable
@given(st.lists(st.binary(max_size=2) | st.text(max_size=2).map(str.encode)).map(b"".join), st.data())
def test_any_bytes_decode_as_they_would_at_once(data, source):
    assert assemble(cut(data, source.draw))[0] == data.decode(errors="replace")


def test_control_and_end_tokens_add_no_text_unless_they_are_the_formats_markers():
    start, end, other = (Token(piece=piece, control=True) for piece in (b"<think>", b"</think>", b"<pad>"))
    pieces = [start, b"a", other, end, b"b", Token(piece=b"</s>", end=True)]
    assert assemble(pieces)[:2] == ("ab", "")
    assert assemble(pieces, **THINK)[:2] == ("b", "a")


def test_text_waits_only_while_it_may_be_a_stop_string():
    deltas, stopped, _ = stream([b"aE", b"N", b"x E", b"ND b", b"unread"], ["END"])
    assert ([delta.text for delta in deltas], stopped) == (["a", "", "ENx ", "", ""], True)


@repeatable
@given(st.text("abé", max_size=20), st.lists(st.text("abé", max_size=4), max_size=3), st.data())
def test_the_stop_string_that_completes_first_ends_the_text(text, stop, source):
    matches = [(text.index(string) + len(string), text.index(string)) for string in stop if string and string in text]
    deltas, stopped, _ = stream(cut(text.encode(), source.draw), stop)
    assert "".join(delta.text for delta in deltas) == (text[: min(matches)[1]] if matches else text)
    assert stopped == bool(matches)
    assert deltas[-1].stop_sequence == (text[min(matches)[1] : min(matches)[0]] if matches else "")


def test_many_long_stop_strings_hold_back_only_what_may_become_one():
    stop = ["a" * 1000 + f"{number:02}" for number in range(64)]
    deltas, stopped, _ = stream([b"a" * 500] * 3 + [b"6", b"4", b"a" * 1000, b"63"], stop)
    assert [len(delta.text) for delta in deltas] == [0, 0, 500, 0, 1002, 0, 0, 0]
    assert (stopped, deltas[-1].stop_sequence) == (True, stop[63])


@pytest.mark.parametrize(
    ("text", "kept"),
    [("a\n  b\n\t c\n d\n  e", "a\n  b\n\t c\n "), ("a\n\n  b", "a\n"), ("a b\n   c", "a b\n   c")],
)
def test_a_line_that_is_indented_too_little_ends_the_text(text, kept):
    assert parse(text, n_indent=2)[0] == kept
    assert stream(single_bytes(text), n_indent=2)[1] == (kept != text)


@pytest.mark.parametrize(("stop", "kept"), [((), "a\nbc\n"), (["c"], "a\nb")])
def test_an_answer_can_be_told_to_end_with_its_line(stop, kept):
    transcript, delta = Transcript(OutputFormat(), stop, [], "seed"), pb.Delta()
    assert not transcript.feed(Token(piece=b"a\nb"), delta)
    transcript.end_at_line_break()
    assert transcript.feed(Token(piece=b"c\nd"), delta)
    assert (delta.text, transcript.reached_line_limit) == (kept, not stop)


def test_stop_strings_apply_to_text_alone():
    assert parse(f"<think>é</think>{HERMES}aéb", ["é"], tool_form="hermes", **THINK) == ("a", "é", [ARGUMENTS], True)
    assert parse(f"aé{HERMES}", ["é"], tool_form="hermes") == ("a", "", [], False)


@pytest.mark.parametrize(
    ("text", "is_open", "expected"),
    [
        ("<think>\na\n\nb\n</think>\n\n c\n", False, (" c\n", "a\n\nb")),
        ("a\n</think>\n\nb", True, ("b", "a")),
        ("<think>a</think>b", True, ("b", "a")),
        ("cut </thi", True, ("", "cut </thi")),
        (" <thin", False, (" <thin", "")),
        ("a <think>b</think>", False, ("a <think>b</think>", "")),
    ],
)
def test_reasoning(text, is_open, expected):
    assert parse(text, reasoning_open=is_open, **THINK)[:2] == expected


@pytest.mark.parametrize(
    ("text", "is_open", "count"),
    [("<think>|a|b|</think>|c", False, 4), ("a|</think>|\n|c", True, 2), ("a|b", False, 0)],
)
def test_reasoning_tokens_are_counted(text, is_open, count):
    deltas, _, _ = stream(text.encode().split(b"|"), reasoning_open=is_open, **THINK)
    assert sum(delta.reasoning_tokens for delta in deltas) == count


def test_a_call_inside_reasoning_is_reasoning():
    assert parse(f"<think>{HERMES}</think>", tool_form="hermes", **THINK) == ("", HERMES, [], False)


@pytest.mark.parametrize(
    ("form", "text", "said", "count"),
    [
        ("hermes", f"Let me look.\n\n{HERMES}\n{HERMES}\n", "Let me look.", 2),
        ("hermes", f"<tool_call>{HERMES}", "<tool_call>", 1),
        ("llama3", LLAMA3, "", 1),
        ("mistral", f"Let me look.{MISTRAL}{MISTRAL}", "Let me look.", 2),
        ("mistral_json", f"[TOOL_CALLS] [{LISTED}, {LISTED}]", "", 2),
        ("mistral_json", f"[TOOL_CALLS][{LISTED}, {LISTED[:9]}", "", 1),
        ("llama3", f"<|python_tag|>{LLAMA3}", "", 1),
    ],
)
def test_json_calls(form, text, said, count):
    assert parse(text, tool_form=form) == (said, "", [ARGUMENTS] * count, True)


def test_xml_values_take_their_schemas_types():
    first = xml(s="12", n="12", b="True", o='{"a": [1]}', maybe="null", other="[1]")
    second = xml(s='\n "é"\\ </parameter>\n', n="NaN", maybe="12")
    _, _, calls, _ = parse(f"{first}\n{second}\n{xml()}", tool_form="qwen_xml")
    assert [json.loads(call) for call in calls] == [
        {"s": "12", "n": 12, "b": True, "o": {"a": [1]}, "maybe": None, "other": [1]},
        {"s": '\n "é"\\ </parameter>\n', "n": "NaN", "maybe": "12"},
        {},
    ]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Write <tool_call> and </tool_call> around it. \n"),
        ("hermes", HERMES.replace('"f"', '"undeclared"')),
        ("hermes", '<tool_call>\n{"name": "f'),
        ("qwen_xml", xml(s="a").replace("=f", "=g")),
        ("llama3", '{"name": "f", "age": 3}'),
        ("llama3", f"For example: {LLAMA3}"),
        ("gemma4", GEMMA4.replace(":f", ":g")),
        ("mistral", "[TOOL_CALLS] is a marker, as [ARGS] is"),
        ("mistral_json", "[TOOL_CALLS][]"),
        ("", HERMES),
    ],
)
def test_what_only_looks_like_a_call_stays_text(form, text):
    assert parse(text, tool_form=form) == (text, "", [], False)


@pytest.mark.parametrize(
    ("form", "text", "arguments", "called"),
    [
        ("hermes", HERMES[: HERMES.index("é")], '{"s": "', False),
        ("hermes", HERMES[:-4], ARGUMENTS, True),
        ("qwen_xml", xml(s="abc").partition("bc")[0], '{"s": "a', False),
        ("gemma4", GEMMA4[: GEMMA4.index("é")], '{"n": 12, "o": {"a": [{}, null]}, "s": "', False),
        ("gemma4", GEMMA4[: GEMMA4.index("one")], '{"n": 12, "o": {"a": [{}, ', False),
        ("qwen_xml", xml(n="123").partition("3")[0], '{"n": 12', False),
    ],
)
def test_a_cut_off_call_keeps_what_it_has(form, text, arguments, called):
    assert parse(text, tool_form=form) == ("", "", [arguments], called)


@pytest.mark.parametrize(("form", "text"), [("hermes", HERMES), ("qwen_xml", xml(s="é }"))])
def test_arguments_stream_before_the_call_ends(form, text):
    deltas, _, _ = stream(single_bytes(text[: text.index("}")]), tool_form=form)
    assert "".join(call.arguments for delta in deltas[:-1] for call in delta.tool_calls) == '{"s": "é '


def test_call_ids_follow_the_seed_and_the_index():
    def ids(seed):
        deltas, _, _ = stream([(HERMES * 2).encode()], seed=seed, tool_form="hermes")
        return [call.id for call in deltas[0].tool_calls]

    assert ids("a") == ids("a")
    assert len({*ids("a"), *ids("b")}) == 4


FRAGMENTS = [HERMES, LLAMA3, xml(s="a", n="1"), "<think>", "</think>", "<|python_tag|>", " " * 17, "\n", "é", "END"]
FRAGMENTS += [GEMMA4, MISTRAL, f"[TOOL_CALLS][{LISTED}, "]


@pytest.mark.parametrize("form", ["", *NAMED_FORMS])
@settings(repeatable, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(FRAGMENTS), st.none() | st.integers(1, 70)), max_size=6), st.data())
def test_nothing_depends_on_where_pieces_are_cut(form, fragments, source):
    text = "".join(fragment[:length] for fragment, length in fragments)
    options = {"stop": ["END", "\n\n"], "tool_form": form, "reasoning_open": source.draw(st.booleans()), **THINK}
    assert assemble(cut(text.encode(), source.draw), **options) == parse(text, **options)


@pytest.mark.parametrize(
    ("form", "start", "piece"),
    [
        ("hermes", "", " "),
        ("hermes", "<think>", "</thin"),
        ("hermes", "<tool_call>", "\n"),
        ("hermes", '<tool_call>{"name": "', "a"),
        ("qwen_xml", "<tool_call><function=f><parameter=o>\n", "[1, "),
    ],
)
def test_a_token_costs_no_more_late_in_a_long_answer(form, start, piece):
    def cost_s(length):
        transcript = Transcript(OutputFormat(tool_form=form, **THINK), ["END"], TOOLS, "seed")
        for text in (start, piece * length):
            transcript.feed(Token(piece=text.encode()), pb.Delta())
        token = Token(piece=piece.encode())
        # Neither other threads nor a garbage collection count: timeit turns that off.
        return timeit.timeit(lambda: transcript.feed(token, pb.Delta()), timer=time.thread_time, number=2000)

    assert cost_s(100_000) < 4 * cost_s(2000)
