"""Turns a chat into tokens with one template: read it, arrange it, render it, tokenize it."""

import itertools
import json
import re
from typing import Any

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.prompts import dialect, rendering
from kvrelay_worker.prompts.answers import AnswerFormat, Answers, learn
from kvrelay_worker.prompts.arranging import Arranger
from kvrelay_worker.prompts.conversation import Conversation, read_chat
from kvrelay_worker.prompts.defaults import Defaults
from kvrelay_worker.prompts.definitions import Definitions
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.memo import Memo
from kvrelay_worker.prompts.pictures import Pictures
from kvrelay_worker.prompts.template import Template, TemplateError
from kvrelay_worker.prompts.texts import with_one_bos

_BRACKETED = re.compile(r"[<\[].+[>\]]")
# Clients send reasoning back inside a message's text, where templates look for these tags.
_REASONING_TAG = re.compile(r"think|thought", re.IGNORECASE)
# A chat as it is sent may be so many times as long as its prompt: JSON has escapes and indentation.
_UNRENDERED_MARGIN = 4
# These change how a prompt ends, and not the form of its answer.
_SWITCHES = ("add_generation_prompt", "enable_thinking", "thinking")
_REMEMBERED_CHARS = 64 * 1024


class Chats:
    """Prepares chats for one template. Making it raises TemplateError if the source does not compile."""

    def __init__(self, vocabulary: Vocabulary, grammars: Grammars, source: str, defaults: Defaults) -> None:
        self._vocabulary, self._defaults = vocabulary, defaults
        constants = {"bos_token": vocabulary.spell(vocabulary.bos), "eos_token": vocabulary.spell(vocabulary.eos)}
        self._template = template = Template(source, constants)
        self._dialect, own_format = dialect.detect(template), learn(template)
        self._writes_calls = own_format.writes_calls
        self._own_format, self._formats = own_format, Memo[AnswerFormat](_REMEMBERED_CHARS)
        self._markers = Markers(vocabulary, _turn_tokens(vocabulary, template))
        self._arranger = Arranger(template, self._dialect, writes_calls=own_format.writes_calls)
        self._definitions = Definitions(template)
        self._answers = Answers(grammars, self._markers, vocabulary)

    def capabilities(self) -> dict[str, bool]:
        """What the template expresses by itself, under llama-server's names."""
        return {
            "supports_string_content": not self._template.takes_parts,
            "supports_typed_content": self._template.takes_parts,
            "supports_tools": self._dialect.lists_tools,
            "supports_tool_calls": self._writes_calls,
            "supports_parallel_tool_calls": self._writes_calls and not self._dialect.one_call,
            "supports_system_role": self._dialect.knows_system,
            "supports_preserve_reasoning": self._dialect.shows_thought,
            "supports_reasoning_effort": self._dialect.reads_effort,
            "supports_object_arguments": self._writes_calls and not self._template.takes_arguments_as_text,
        }

    def prepare(self, request: wpb.PrepareRequest, pictures: Pictures, response: wpb.PrepareResponse) -> None:
        """Fills in the prompt's tokens, and all that depends on how the prompt ends."""
        chat, tokenizer = request.prompt.chat, self._markers.tokenizer
        if 0 < request.context_tokens * _UNRENDERED_MARGIN < chat.ByteSize():
            tokenizer.refuse_far_above(request.context_tokens, _shown_text(chat), "messages", margin=_UNRENDERED_MARGIN)
        conversation = read_chat(chat, pictures)
        variables, budget_tokens = self._defaults.settle(chat, self._dialect.efforts)
        if (
            chat.HasField("add_generation_prompt")
            and not chat.add_generation_prompt
            and not chat.continue_final_message
        ):
            variables["add_generation_prompt"] = False
        rendered, answer_format = self._render(conversation, variables), self._format_with(variables)
        parts, text = rendered.parts, "".join(rendered.parts)
        if conversation.answer_start is not None:
            first, *rest = self._markers.split(answer_format.before_answer(text))
            parts = [*parts[:-1], parts[-1] + first, *rest]
            parts[-1] += conversation.answer_start

        tokenizer.refuse_far_above(request.context_tokens, pictures.without("".join(parts[::2])).encode(), "messages")
        self._tokenize(parts, rendered.last_turn_parts, pictures, response)
        if request.with_text:
            bos = self._vocabulary.spell(self._vocabulary.bos) if self._vocabulary.wants_bos else ""
            response.text = pictures.spelled("".join(parts)).removeprefix(bos)
        if 0 < request.context_tokens < len(response.tokens):
            return  # It will be refused, so its grammar is of no use.
        self._answers.fill(
            response,
            answer_format,
            text,
            conversation.calling,
            request.constraint,
            budget_tokens=budget_tokens,
            last_words=self._defaults.budget_message,
            continued=chat.continue_final_message,
        )

    def _format_with(self, variables: dict[str, Any]) -> AnswerFormat:
        """The form of the model's answers, which some templates change with a variable."""
        shaping = {
            name: value for name, value in variables.items() if name not in _SWITCHES and name in self._template.source
        }
        key = json.dumps(shaping, sort_keys=True)
        learnt = (
            self._formats.get(key, len(key), lambda: learn(self._template, shaping)) if shaping else self._own_format
        )
        return learnt if self._writes_calls and learnt.writes_calls else learnt.described()

    def _render(self, conversation: Conversation, variables: dict[str, Any]) -> rendering.Rendering:
        listed = conversation.listed if self._arranger.lists_tools else []
        tools = [self._definitions.of(tool) for tool in listed] or self._dialect.no_tools
        may_call, refusals = conversation.calling is not None, []
        for messages, last_user in self._arranger.arrangements(
            conversation.messages, conversation.listed, may_call=may_call
        ):
            try:
                return rendering.render(self._template, self._markers, messages, tools, variables, last_user)
            except TemplateError as error:
                refusals.append(str(error))
        raise InvalidRequestError(f"the chat template failed: {refusals[0]}", field="messages")

    def _tokenize(
        self, parts: list[str], last_turn_parts: int, pictures: Pictures, response: wpb.PrepareResponse
    ) -> None:
        runs = self._markers.tokenize(parts, pictures)
        # A stray line break before the template's BOS must not earn the prompt a second one.
        if self._vocabulary.wants_bos and parts[0].isspace() and runs[1:2] == [[self._vocabulary.bos]]:
            runs[0] = []
        tokens = list(itertools.chain.from_iterable(runs))
        if tokens and tokens[-1] < 0:
            raise InvalidRequestError("the prompt ends in an image, and text must follow it", field="messages")
        response.tokens.extend(with_one_bos(self._vocabulary, tokens))
        if before := sum(map(len, runs[:last_turn_parts])):
            response.last_turn_tokens = max(0, before + len(response.tokens) - len(tokens))


def _turn_tokens(vocabulary: Vocabulary, template: Template) -> list[int]:
    """The tokens with which the template builds turns, though llama.cpp does not call them control tokens."""
    framing = dialect.turn_framing(template)
    spelled = ((token, vocabulary.spell(token)) for token in vocabulary.user_defined)
    return [
        token
        for token, marker in spelled
        if _BRACKETED.fullmatch(marker) and marker in framing and not _REASONING_TAG.search(marker)
    ]


def _shown_text(chat: pb.Chat) -> bytes:
    """The chat's texts that a template is sure to show, give or take a few bytes. It may drop reasoning."""
    shown = [tool.SerializeToString() for tool in chat.tools if not tool.deferred]
    for message in chat.messages:
        said = pb.ChatMessage()
        said.CopyFrom(message)
        said.role = said.reasoning_content = said.tool_call_id = ""
        # Unlike reading a field, this makes no str of it.
        text = said.SerializeToString()
        shown.append(text.rpartition(b"</think>")[2] if message.role == "assistant" else text)
    return b"".join(shown)
