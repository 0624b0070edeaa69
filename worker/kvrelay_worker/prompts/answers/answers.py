"""Settles how one prompt's answer is constrained and read."""

import itertools

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_common.answer_forms import ARGUMENTS, NAME
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.answers.grammars import Grammar, GrammarMaker
from kvrelay_worker.prompts.answers.lark import Lark
from kvrelay_worker.prompts.answers.learning import AnswerFormat
from kvrelay_worker.prompts.conversation import Calling
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.memo import Memo

# An agent sends the same tools with every request.
_REMEMBERED_CHARS = 8 << 20
_MAX_LOOSENED = 64


class Answers:
    """Fills in a PrepareResponse's output format, grammar and reasoning limit. It is for one thread."""

    def __init__(self, grammars: Grammars, markers: Markers, vocabulary: Vocabulary) -> None:
        self._markers = markers
        self._maker = GrammarMaker(grammars, lambda: Lark(markers, vocabulary))
        self._remembered: Memo[Grammar] = Memo(_REMEMBERED_CHARS)

    def fill(
        self,
        response: worker_pb2.PrepareResponse,
        answer_format: AnswerFormat | None,
        prompt: str,
        calling: Calling | None,
        constraint: pb.Constraint,
        *,
        budget_tokens: int | None = None,
        last_words: str = "",
        continued: bool = False,
    ) -> None:
        """`prompt` is the end of a rendered chat. A raw prompt has no format.

        Reasoning that runs out of its budget ends with `last_words`. A `continued` answer starts inside its text.
        """
        if answer_format:
            answer_format = answer_format.for_prompt(prompt)
            _describe(response.output, answer_format, prompt, reads_calls=bool(calling), continued=continued)
            if response.output.reasoning_end and budget_tokens is not None:
                first, *rest = self._markers.split(answer_format.closing())
                closing = self._markers.tokenize([(last_words if budget_tokens else "") + first, *rest])
                response.reasoning_limit.CopyFrom(_limit(response.output, budget_tokens, closing))
        if calling or constraint.WhichOneof("kind"):
            grammar = self._grammar(constraint, calling, response.output)
            response.grammar = grammar.text
            response.loosened.extend(grammar.loosened[:_MAX_LOOSENED])
            if (more := len(grammar.loosened) - _MAX_LOOSENED) > 0:
                response.loosened.append(f"and {more} more")

    def _grammar(self, constraint: pb.Constraint, calling: Calling | None, output: worker_pb2.OutputFormat) -> Grammar:
        tools = calling and [(tool.name, tool.source, tool.field, tool.strict, tool.input) for tool in calling.tools]
        choice = calling and (calling.required, calling.parallel)
        key = repr((constraint, output, tools, choice))
        return self._remembered.get(key, len(key), lambda: self._maker.make(constraint, calling, output))


def _describe(
    output: worker_pb2.OutputFormat, answer_format: AnswerFormat, prompt: str, *, reads_calls: bool, continued: bool
) -> None:
    """Says how to read the answer to this prompt."""
    if answer_format.may_reason(prompt) and not continued:
        output.reasoning_start, output.reasoning_end = answer_format.reasoning_start, answer_format.reasoning_end
        output.reasoning_open = answer_format.is_reasoning_open(prompt)
    if reads_calls:
        output.tool_form = answer_format.tool_form
        output.form.CopyFrom(answer_format.form)
    elif joints := [j for j in answer_format.form.joints if not {j.source, j.target} & {NAME, ARGUMENTS}]:
        output.form.joints.extend(joints)
    if answer_format.wraps_text and (continued or answer_format.is_text_open(prompt)):
        output.form.text_open = True


def _limit(output: worker_pb2.OutputFormat, budget_tokens: int, closing: list[list[int]]) -> worker_pb2.ReasoningLimit:
    return worker_pb2.ReasoningLimit(
        max_tokens=budget_tokens,
        start=output.reasoning_start,
        end=output.reasoning_end,
        open=output.reasoning_open,
        close=itertools.chain.from_iterable(closing),
    )
