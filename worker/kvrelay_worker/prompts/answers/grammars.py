"""Makes the grammar of an answer from a request's tools and constraint, and says what in them it does not enforce."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.worker_pb2 import Notation, OutputFormat
from kvrelay_common.answer_forms import MARKER, NAME, START, TEXT, trigger
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.prompts import limits
from kvrelay_worker.prompts.answers import regexes, schemas
from kvrelay_worker.prompts.answers.keyed import Keyed
from kvrelay_worker.prompts.answers.lark import GrammarTooLargeError, Lark
from kvrelay_worker.prompts.answers.layout import Calls, Layout, has_bare_calls
from kvrelay_worker.prompts.answers.schemas import Schema
from kvrelay_worker.prompts.answers.values import SPACE, Values
from kvrelay_worker.prompts.conversation import Calling, Tool

_FIELDS = {"json_schema": "response_format", "grammar": "grammar", "regex": "regex"}
_ANSWER_OPTIONS = {"whitespace_pattern": SPACE}
# An answer that starts as a call does must be spaced as one, or the lexer drops the call at the first space.
_CALL_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_ARGUMENTS = {"type": "object"}
_REMEMBERED_EXPRESSIONS = 4096

# Writes an expression into a grammar.
_Writer = Callable[[Lark], str]


@dataclass(frozen=True)
class Grammar:
    # Empty if the answer is free.
    text: str = ""
    loosened: tuple[str, ...] = ()


class GrammarMaker:
    """Makes grammars that are known to compile, for one vocabulary."""

    def __init__(self, grammars: Grammars, new_lark: Callable[[], Lark]) -> None:
        self._grammars, self._new_lark = grammars, new_lark
        self._compiles = functools.lru_cache(_REMEMBERED_EXPRESSIONS)(self._expression_compiles)

    def make(self, constraint: pb.Constraint, calling: Calling | None, output: OutputFormat) -> Grammar:
        """Raises InvalidRequestError for what is invalid, and for what is strict and cannot be enforced in full."""
        kind = constraint.WhichOneof("kind")
        if not kind:
            return self._with_calls(calling, output, lambda _: "") if calling else Grammar()
        text, loosened = self._constraint(constraint, kind, bool(calling) and has_bare_calls(output.form))
        is_whole = kind != "json_schema" and _spells_markers(getattr(constraint, kind), output)
        grammar, problem = self._attempt(
            text if is_whole else lambda lark: Layout(lark, output, None).answer(text(lark))
        )
        if problem:
            raise _refusal(_FIELDS[kind], problem)
        if not calling or (is_whole and not calling.required):
            return Grammar(grammar, loosened)
        with_calls = self._with_calls(calling, output, text)
        return replace(with_calls, loosened=loosened + with_calls.loosened)

    def _attempt(self, write: _Writer) -> tuple[str, str]:
        """A grammar, and why it cannot be used if it cannot."""
        lark = self._new_lark()
        try:
            start = write(lark)
        except GrammarTooLargeError:
            return "", f"its grammar takes more than {limits.MAX_GRAMMAR_BYTES} bytes"
        grammar = lark.finish(start)
        return grammar, self._grammars.problem(grammar) if start else "no value fits it"

    def _expression_compiles(self, expression: str) -> bool:
        is_rule = expression.startswith("%json")
        return not self._attempt(lambda lark: lark.rule(expression) if is_rule else lark.lexeme(expression))[1]

    def _constraint(
        self, constraint: pb.Constraint, kind: str, beside_bare_call: bool
    ) -> tuple[_Writer, tuple[str, ...]]:
        """What writes the constrained text's expression, and what that leaves loose."""
        field, text = _FIELDS[kind], getattr(constraint, kind)
        limits.check_size(text, field)
        if kind != "json_schema":
            source = _regex_source(text) if kind == "regex" else _grammar_source(text)
            return lambda lark: lark.subgrammar(source), ()
        root = limits.json_object(text, field)
        guided = root | {"x-guidance": _CALL_OPTIONS if beside_bare_call else _ANSWER_OPTIONS}

        def by_llguidance(lark: Lark) -> str:
            return lark.subgrammar(f"start: %json {json.dumps(guided)}")

        # llguidance keeps the order of properties, and knows some keywords better.
        problem = "" if (needs_own := schemas.needs_own_grammar(root)) else self._attempt(by_llguidance)[1]
        if not needs_own and not problem:
            return by_llguidance, ()
        schema = Schema(root, field, self._compiles)
        notation = Notation(item_separator=", ", key_separator=": ", indented=not beside_bare_call)

        def by_values(lark: Lark) -> str:
            return Values(lark, notation, schema).value(root, "")

        own_problem = self._attempt(by_values)[1]
        if own_problem or (problem and schema.lacks("$ref")):
            raise _refusal(field, problem or own_problem)
        if schema.loosened and (constraint.strict or not constraint.HasField("strict")):
            raise _not_strict(schema)
        return by_values, tuple(schema.loosened)

    def _with_calls(self, calling: Calling, output: OutputFormat, text: _Writer) -> Grammar:
        """The grammar with the tools' schemas. A schema that llguidance cannot compile is given up, unless strict."""
        read = {tool.name: self._schema(tool) for tool in calling.tools}

        def write(lark: Lark) -> str:
            arguments = {}
            for tool in calling.tools:
                if not (own := _arguments(lark, output, read[tool.name])):
                    read[tool.name] = self._given_up(tool, "no arguments fit it")
                arguments[tool.name] = own or _arguments(lark, output, read[tool.name])
            return Layout(lark, output, Calls(arguments, calling.required, calling.parallel)).answer(text(lark))

        grammar, problem = self._attempt(write)
        if problem:
            for tool in calling.tools:
                if own := self._attempt(functools.partial(_arguments, output=output, schema=read[tool.name]))[1]:
                    read[tool.name] = self._given_up(tool, own)
            grammar, problem = self._attempt(write)
        # What is left is their sum. The largest go first, twice as many each time.
        lenient = sorted((tool for tool in calling.tools if not tool.strict), key=lambda tool: -len(tool.source))
        count = 1
        while problem and lenient:
            read |= {tool.name: self._given_up(tool, problem) for tool in lenient[:count]}
            lenient, count = lenient[count:], count * 2
            grammar, problem = self._attempt(write)
        if problem:
            raise _refusal("tools", problem)
        for tool in calling.tools:
            if tool.strict and read[tool.name].loosened:
                raise _not_strict(read[tool.name])
        return Grammar(grammar, tuple(note for schema in read.values() for note in schema.loosened))

    def _schema(self, tool: Tool) -> Schema:
        """A tool's schema. The format of a custom tool's text becomes the pattern of its one parameter."""
        kind = tool.input.WhichOneof("kind") if tool.input else None
        if not tool.input or not kind:
            return Schema(tool.schema, tool.field, self._compiles)
        limits.check_size(getattr(tool.input, kind), tool.field)
        regex = regexes.from_grammar(tool.input.grammar) if kind == "grammar" else tool.input.regex or None
        text: dict[str, Any] = {"type": "string"}
        if regex is not None:
            text["pattern"] = f"^(?:{regex.removeprefix('^').removesuffix('$') if kind == 'regex' else regex})$"
        schema = Schema({"properties": {"input": text}, "required": ["input"]}, tool.field, self._compiles)
        if regex is None:
            schema.loosen(".input", kind)
        return schema

    def _given_up(self, tool: Tool, problem: str) -> Schema:
        if tool.strict:
            raise _refusal(tool.field, problem)
        schema = Schema(_ANY_ARGUMENTS, tool.field, self._compiles)
        schema.loosen("", "the whole schema")
        return schema


def _arguments(lark: Lark, output: OutputFormat, schema: Schema) -> str:
    values = Values(lark, output.form.notation, schema)
    expression = Keyed(output.form, values).arguments() if output.form.HasField("keyed") else values.arguments()
    return expression and lark.rule(expression)


def _spells_markers(source: str, output: OutputFormat) -> bool:
    """Whether a regex or grammar has markers of the answer's layout in it, and so describes the whole answer."""
    joints = (
        joint for joint in output.form.joints if joint.source == START or (joint.source, joint.target) == (TEXT, NAME)
    )
    leads = [output.reasoning_start, output.reasoning_end, *(trigger(joint.spelling) for joint in joints)]
    unescaped = re.sub(r"\\(\W)", r"\1", source, flags=re.ASCII)
    return any(lead in unescaped for lead in leads if MARKER.search(lead))


def _regex_source(regex: str) -> str:
    return f"start: /{regex_to_lark(regex, 'dw')}/" if regex else 'start: ""'


def _grammar_source(grammar: str) -> str:
    if grammar.count("::=") > limits.MAX_GBNF_RULES:
        raise _refusal("grammar", f"it has more than {limits.MAX_GBNF_RULES} rules")
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exceptions.
        raise _refusal("grammar", str(error)) from None


def _refusal(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} cannot be enforced: {problem.strip()[:600]}", field=field)


def _not_strict(schema: Schema) -> InvalidRequestError:
    return _refusal(schema.field, f"it is strict, and no grammar checks {'; '.join(schema.loosened)}")
