"""Answers Prepare: a prompt's tokens, the grammar of its answer, and how to read that answer."""

import itertools
from collections.abc import Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from kvrelay_common.tool_forms import FORMS
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts import conversation, described_tools, dialect, rendering, turns
from kvrelay_worker.prompts.answer_grammar import AnswerGrammars
from kvrelay_worker.prompts.defaults import Defaults
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.pictures import Pictures
from kvrelay_worker.prompts.template import Template, TemplateError


class Prompter:
    """Keeps nothing between requests, so any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, chat_template: str | None, defaults: Defaults | None = None) -> None:
        """`chat_template` is the operator's template. Without one, the model's own is used."""
        self.grammars = Grammars(vocabulary)
        self._vocabulary, self._defaults = vocabulary, defaults or Defaults()
        self._markers = Markers(vocabulary)
        self._answers = AnswerGrammars(self.grammars, self._markers)
        self._chat: tuple[Template, dialect.Dialect] | None = None
        self._why_no_chat = "this model has no chat template"
        source = vocabulary.chat_template if chat_template is None else chat_template
        if chat_template is not None and not chat_template.strip():
            raise ModelError("--chat-template is empty")
        if source:
            constants = {"bos_token": self._spell(vocabulary.bos), "eos_token": self._spell(vocabulary.eos)}
            try:
                template = Template(source, constants)
                self._chat = template, dialect.detect(template)
            except TemplateError as error:
                if chat_template is not None:
                    raise ModelError(f"--chat-template is not a valid template: {error}") from None
                self._why_no_chat = f"this model's chat template is broken ({error})"

    def prepare(
        self, request: worker_pb2.PrepareRequest, images: Sequence[Sequence[int]] = ()
    ) -> worker_pb2.PrepareResponse:
        """`images` has the tokens of each image in a chat."""
        prompt, response = request.prompt, worker_pb2.PrepareResponse(sampling=self._defaults.sampling)
        calling = None
        match prompt.WhichOneof("kind"):
            case "text":
                response.tokens.extend(self._text_tokens(request))
            case "tokens":
                self._vocabulary.check(prompt.tokens.ids, "prompt")
                response.tokens.extend(prompt.tokens.ids)
            case "chat":
                calling = self._prepare_chat(prompt.chat, Pictures(images), response)
                response.images.extend(pb.TokenIds(ids=image) for image in images)
            case _:
                raise InvalidRequestError("a prompt needs text, token ids or a chat", field="prompt")
        response.grammar = self._answers.build(request.constraint, calling, response.output)
        return response

    def _text_tokens(self, request: worker_pb2.PrepareRequest) -> list[int]:
        text = request.prompt.text
        if request.parse_special or not request.HasField("parse_special"):
            tokens = list(itertools.chain.from_iterable(self._markers.tokenize(self._markers.split(text))))
        else:
            tokens = self._markers.tokenize_plain(text)
        add_special = request.add_special or not request.HasField("add_special")
        return self._with_one_bos(tokens) if tokens and add_special else tokens

    def _prepare_chat(
        self, chat: pb.Chat, pictures: Pictures, response: worker_pb2.PrepareResponse
    ) -> conversation.Calling | None:
        if self._chat is None:
            advice = "start its workers with --chat-template, or send plain text (--raw, /v1/completions)"
            raise InvalidRequestError(f"{self._why_no_chat}: {advice}", field="messages")
        template, traits = self._chat
        messages = conversation.read_messages(chat, pictures, knows_developer=traits.knows_developer)
        tools = conversation.read_tools(chat)
        calling = conversation.read_calling(chat, tools)
        if calling:
            if traits.tool_form is None:
                raise InvalidRequestError(
                    f"this model's chat template writes tool calls in none of the supported forms ({', '.join(FORMS)})",
                    field="tools",
                )
            response.output.tool_form = traits.tool_form.name
        answer_start = conversation.take_answer_start(messages) if chat.continue_final_message else ""
        last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
        if last_user is not None:
            last_user = len(_arranged(messages[: last_user + 1], tools, traits)) - 1
        messages = _arranged(messages, tools, traits)
        kwargs, budget_tokens = self._defaults.settle(chat, traits.efforts)
        definitions = [tool.definition() for tool in tools if traits.renders_tools] or traits.no_tools
        try:
            rendered = rendering.render(template, self._markers, messages, definitions, kwargs, last_user)
        except TemplateError as error:
            raise InvalidRequestError(f"the chat template failed: {error}", field="messages") from None

        parts = rendered.parts
        if traits.reasoning:
            _set_reasoning(response.output, *traits.reasoning, "".join(parts).rstrip())
        if chat.continue_final_message:
            parts = self._continued(parts, answer_start, response.output)
        if response.output.reasoning_end and budget_tokens is not None:
            response.reasoning_limit.CopyFrom(self._limit(response.output, budget_tokens))

        runs = self._markers.tokenize(parts, pictures)
        # A stray line break before the template's BOS must not earn the prompt a second one.
        if self._vocabulary.wants_bos and parts[0].isspace() and runs[1:2] == [[self._vocabulary.bos]]:
            runs[0] = []
        tokens = list(itertools.chain.from_iterable(runs))
        if tokens and tokens[-1] < 0:
            raise InvalidRequestError("the prompt ends in an image, and text must follow it", field="messages")
        response.tokens.extend(self._with_one_bos(tokens))
        if before := sum(map(len, runs[: rendered.last_turn_parts])):
            response.last_turn_tokens = max(0, before + len(response.tokens) - len(tokens))
        return calling

    def _continued(self, parts: list[str], answer_start: str, output: worker_pb2.OutputFormat) -> list[str]:
        """A prompt's parts, with the answer begun. Reasoning can only come before that."""
        first, *rest = self._markers.split(f"\n{output.reasoning_end}\n\n" if output.reasoning_open else "")
        output.CopyFrom(worker_pb2.OutputFormat(tool_form=output.tool_form))
        continued = [*parts[:-1], parts[-1] + first, *rest]
        continued[-1] += answer_start
        return continued

    def _limit(self, output: worker_pb2.OutputFormat, budget_tokens: int) -> worker_pb2.ReasoningLimit:
        first, *rest = self._markers.split(f"\n{output.reasoning_end}")
        last_words = self._defaults.budget_message if budget_tokens else ""
        return worker_pb2.ReasoningLimit(
            max_tokens=budget_tokens,
            start=output.reasoning_start,
            end=output.reasoning_end,
            open=output.reasoning_open,
            close=itertools.chain.from_iterable(self._markers.tokenize([last_words + first, *rest])),
        )

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        if bos is None or not self._vocabulary.wants_bos:
            return tokens
        return [bos, *itertools.dropwhile(lambda token: token == bos, tokens)]

    def _spell(self, token: int | None) -> str:
        return "" if token is None else self._vocabulary.piece(token).decode(errors="replace")


def _arranged(
    messages: list[conversation.Message], tools: list[conversation.Tool], traits: dialect.Dialect
) -> list[conversation.Message]:
    messages = turns.with_instructions_placed(messages, traits)
    if traits.renders_tools:
        messages = turns.with_calls_fitted(messages, traits)
    else:
        messages = described_tools.describe(messages, tools, knows_system=traits.knows_system)
    return turns.alternating(messages) if traits.alternates else messages


def _set_reasoning(output: worker_pb2.OutputFormat, start: str, end: str, prompt: str) -> None:
    # A template turns reasoning off by closing the block itself.
    if not prompt.endswith(end):
        output.reasoning_start, output.reasoning_end = start, end
        output.reasoning_open = prompt.endswith(start)
