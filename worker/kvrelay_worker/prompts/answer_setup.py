"""Says how an answer is to be read and constrained, from the form in which a template writes calls and reasoning."""

import itertools
from dataclasses import dataclass, replace

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.tool_forms import FORMS, HERMES, SAMPLE_ID, ToolForm
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts.answer_grammar import AnswerGrammars
from kvrelay_worker.prompts.conversation import Calling
from kvrelay_worker.prompts.dialect import PROBE_TOOL
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.template import Template, TemplateError

_REASONING_MARKERS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class AnswerFormat:
    writes_calls: bool
    tool_form: ToolForm | None
    reasoning: tuple[str, str] | None

    def described(self) -> "AnswerFormat":
        return replace(self, tool_form=HERMES)

    def before_answer(self, prompt: str) -> str:
        is_open = self.reasoning and prompt.rstrip().endswith(self.reasoning[0])
        return f"\n{self.reasoning[1]}\n\n" if self.reasoning and is_open else ""


def learn(template: Template) -> AnswerFormat:
    call = {"id": SAMPLE_ID, "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": SAMPLE_ID},
    ]
    try:
        called = "".join(template.render({"messages": messages, "tools": [PROBE_TOOL]}).split())
    except TemplateError:
        called = ""
    form = next((form for form in FORMS.values() if any(sample in called for sample in form.samples)), None)
    reasoning = next((pair for pair in _REASONING_MARKERS if any(m in template.source for m in pair)), None)
    return AnswerFormat("value" in called.rpartition("Hello")[2], form, reasoning)


class Answers:
    def __init__(self, grammars: Grammars, markers: Markers, vocabulary: Vocabulary) -> None:
        self._grammars, self._markers = AnswerGrammars(grammars, markers), markers

    def fill(
        self,
        response: wpb.PrepareResponse,
        form: AnswerFormat | None,
        prompt: str,
        calling: Calling | None,
        constraint: pb.Constraint,
        *,
        budget_tokens: int | None = None,
        last_words: str = "",
        continued: bool = False,
    ) -> None:
        output, prompt = response.output, prompt.rstrip()
        if form and calling:
            if form.tool_form is None:
                raise InvalidRequestError(
                    f"this model's chat template writes tool calls in none of the supported forms ({', '.join(FORMS)})",
                    field="tools",
                )
            output.tool_form = form.tool_form.name
        # A template turns reasoning off by closing the block itself.
        if form and form.reasoning and not continued and not prompt.endswith(form.reasoning[1]):
            output.reasoning_start, output.reasoning_end = form.reasoning
            output.reasoning_open = prompt.endswith(output.reasoning_start)
        if output.reasoning_end and budget_tokens is not None:
            first, *rest = self._markers.split(f"\n{output.reasoning_end}")
            close = self._markers.tokenize([(last_words if budget_tokens else "") + first, *rest])
            limit = response.reasoning_limit
            limit.max_tokens, limit.open = budget_tokens, output.reasoning_open
            limit.start, limit.end = output.reasoning_start, output.reasoning_end
            limit.close.extend(itertools.chain.from_iterable(close))
        response.grammar = self._grammars.build(constraint, calling, output)
