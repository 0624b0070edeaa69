"""The grammar of a whole answer: reasoning, then calls, constrained text or free text.

It accepts only what the coordinator's parser reads the same way.
"""

import json

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_common.tool_forms import FORMS, HERMES, ToolForm
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.prompts import limits, schemas
from kvrelay_worker.prompts.call_grammar import BARE_START, BARE_START_AS_JSON, CALLS
from kvrelay_worker.prompts.conversation import Calling, Tool
from kvrelay_worker.prompts.lark import ANY, GAP, Lark, quoted, without
from kvrelay_worker.prompts.markers import Markers

_FIELDS = {"json_schema": "response_format", "grammar": "grammar", "regex": "regex"}
_BREAK = r"/\n{0,2}/"


class AnswerGrammars:
    def __init__(self, grammars: Grammars, markers: Markers) -> None:
        self._grammars = grammars
        self._markers = markers

    def build(self, constraint: pb.Constraint, calling: Calling | None, output: worker_pb2.OutputFormat) -> str:
        """A grammar that is known to compile; empty if the answer is free."""
        kind = constraint.WhichOneof("kind")
        source = grammar = ""
        if kind:
            source = _source(constraint, kind, beside_bare_call=bool(calling and FORMS[output.tool_form].bare))
            grammar = self._compose(source, None, output)
            if problem := self._grammars.problem(grammar):
                raise _invalid(_FIELDS[kind], problem)
        if not calling:
            return grammar
        grammar = self._compose(source, calling, output)
        problem = self._grammars.problem(grammar)
        # Not every form hands the whole schema to llguidance, so the schemas are checked in one that does.
        if problem or (output.tool_form != HERMES.name and self._call_problem(HERMES.name, calling.tools)):
            for tool in calling.tools:
                if own := self._call_problem(HERMES.name, [tool]) or self._call_problem(output.tool_form, [tool]):
                    raise _invalid(tool.field, own)
        if problem:
            raise _invalid("tools", problem)
        return grammar

    def _call_problem(self, form: str, tools: list[Tool]) -> str:
        calling = Calling(tools, required=True, parallel=False)
        return self._grammars.problem(self._compose("", calling, worker_pb2.OutputFormat(tool_form=form)))

    def _compose(self, source: str, calling: Calling | None, output: worker_pb2.OutputFormat) -> str:
        lark = Lark(self._markers)
        options = [lark.subgrammar(source)] if source and not (calling and calling.required) else []
        is_free = bool(calling and not calling.required and not source)
        if calling:
            form = FORMS[output.tool_form]
            text = _free_text(form, output) if is_free else ""
            options.append(_calls(lark, form, calling, text))
            if text:
                options.append(lark.lexeme(text))
        answer = lark.rule(" | ".join(options))
        if not output.reasoning_end:
            return lark.finish(answer)
        reasoning = lark.marker(output.reasoning_end, after=without(output.reasoning_end))
        if not is_free:
            reasoning += f" {_BREAK}"
        if not output.reasoning_open:
            reasoning = f"({lark.marker(output.reasoning_start, after=GAP if is_free else '')} {reasoning})?"
        return lark.finish(f"{reasoning} {answer}")


def _free_text(form: ToolForm, output: worker_pb2.OutputFormat) -> str:
    """A lexeme's body for text in which neither a call nor reasoning starts."""
    conditions = [without(form.opener)]
    if form.bare:
        conditions.append(rf"~(/\n*/ {BARE_START} {ANY})")
    if output.reasoning_start and not output.reasoning_open:
        conditions.append(f"~({GAP} {quoted(output.reasoning_start)} {ANY})")
    return f"({' & '.join(conditions)})"


def _calls(lark: Lark, form: ToolForm, calling: Calling, text: str) -> str:
    if form.listed:
        entry = lark.rule(CALLS[form.name](lark, calling.tools))
        more = f'(", " {entry})*' if calling.parallel else ""
        return f'{lark.marker(form.opener, after=text or _BREAK)} "[" {entry} {more} {lark.marker(form.closer)}'
    call = lark.rule(f"{CALLS[form.name](lark, calling.tools)} {lark.marker(form.closer)}")
    if form.bare:
        # Beside free text, the start must be one lexeme. Beside a JSON answer, it must be cut as JSON is.
        start = lark.lexeme(BARE_START) if text else BARE_START_AS_JSON
        call = f"{start} {call}"
        # Such templates refuse a turn with two calls. An opener that the model has no token for is left out.
        return f"{lark.marker(form.opener)}? {call}" if lark.is_control(form.opener) else call
    first = f"{lark.marker(form.opener, after=text or _BREAK)} {call}"
    return f"{first} ({lark.marker(form.opener, after=_BREAK)} {call})*" if calling.parallel else first


def _source(constraint: pb.Constraint, kind: str, *, beside_bare_call: bool) -> str:
    """The constraint as a Lark grammar."""
    field, text = _FIELDS[kind], getattr(constraint, kind)
    limits.check_size(text, field)
    if kind == "json_schema":
        schema = schemas.for_answer(limits.json_object(text, field), beside_bare_call=beside_bare_call)
        return f"start: %json {json.dumps(schema)}"
    if kind == "regex":
        return f"start: /{regex_to_lark(text, 'dw')}/" if text else 'start: ""'
    if text.count("::=") > limits.MAX_GBNF_RULES:
        raise _invalid(field, f"it has more than {limits.MAX_GBNF_RULES} rules")
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter raises plain Exceptions.
        raise _invalid(field, str(error)) from None


def _invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} cannot be enforced: {problem.strip()[:600]}", field=field)
