"""Answers Prepare: a prompt's tokens, the grammar of its answer, and how to read that answer."""

from collections.abc import Sequence

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_worker.engine.grammar import Grammars
from kvrelay_worker.engine.vocabulary import Vocabulary
from kvrelay_worker.errors import ModelError
from kvrelay_worker.prompts.answers import Answers
from kvrelay_worker.prompts.chats import Chats
from kvrelay_worker.prompts.defaults import Defaults
from kvrelay_worker.prompts.infill import infill_prompt
from kvrelay_worker.prompts.markers import Markers
from kvrelay_worker.prompts.pictures import Pictures
from kvrelay_worker.prompts.template import TemplateError
from kvrelay_worker.prompts.texts import Texts


class Prompter:
    """Does all that needs a model's tokenizer or chat template. It has caches, so one thread at a time may use it.

    A hostile prompt can crash it or keep it busy, so a worker runs it only in helper processes.
    """

    def __init__(self, vocabulary: Vocabulary, chat_template: str | None, defaults: Defaults | None = None) -> None:
        """`chat_template` is the operator's template. Without one, the model's own are used."""
        self.grammars = Grammars(vocabulary)
        self._vocabulary, self._defaults = vocabulary, defaults or Defaults()
        self._markers = Markers(vocabulary)
        self._texts = Texts(vocabulary, self._markers)
        self._answers = Answers(self.grammars, self._markers, vocabulary)
        if chat_template is not None and not chat_template.strip():
            raise ModelError("--chat-template is empty")
        self._tool_source = "" if chat_template else vocabulary.template("tool_use") or ""
        self._source = chat_template or vocabulary.chat_template or self._tool_source
        self._why_no_chat = "this model has no chat template"
        self._chats = self._load(self._source, from_operator=bool(chat_template))
        self._tool_chats = self._load(self._tool_source, from_operator=False) or self._chats

    def _load(self, source: str, *, from_operator: bool) -> Chats | None:
        try:
            return Chats(self._vocabulary, self.grammars, source, self._defaults) if source else None
        except TemplateError as error:
            if from_operator:
                raise ModelError(f"--chat-template is not a valid template: {error}") from None
            self._why_no_chat = f"this model's chat template is broken ({error})"
            return None

    def warm(self) -> None:
        """Builds the tables that grammars need, which takes seconds for a large vocabulary."""
        self.grammars.warm()

    def prepare(self, request: wpb.PrepareRequest, images: Sequence[Sequence[int]] = ()) -> wpb.PrepareResponse:
        """Answers a Prepare call. `images` has the tokens of each image in a chat."""
        if request.describe:
            return wpb.PrepareResponse(description=self._describe())
        prompt, response = request.prompt, wpb.PrepareResponse(sampling=self._defaults.sampling)
        response.sampling.logit_bias.update(self._texts.bias(request.text_bias))
        if prompt.HasField("chat"):
            self._chats_for(prompt.chat).prepare(request, Pictures(images), response)
            response.images.extend(pb.TokenIds(ids=image) for image in images)
            return response
        if prompt.HasField("infill"):
            tokens, shared_tokens = infill_prompt(
                self._vocabulary, self._markers, prompt.infill, request.context_tokens
            )
            response.last_turn_tokens = shared_tokens
        else:
            tokens = self._texts.prompt(request)
        response.tokens.extend(tokens)
        self._answers.fill(response, None, "", None, request.constraint)
        return response

    def prepare_inputs(self, request: wpb.PrepareInputsRequest, context_tokens: int) -> wpb.PrepareInputsResponse:
        """Answers a PrepareInputs call. An input may have at most `context_tokens`."""
        return self._texts.inputs(request, context_tokens)

    def spell(self, request: wpb.SpellRequest) -> wpb.SpellResponse:
        """Answers a Spell call."""
        vocabulary = self._vocabulary
        response = wpb.SpellResponse(text=vocabulary.detokenize(request.tokens))
        for token in request.tokens:
            control, end = token in vocabulary.control, token in vocabulary.ends
            response.tokens.add(id=token, piece=vocabulary.piece(token), control=control, end=end)
        return response

    def _chats_for(self, chat: pb.Chat) -> Chats:
        if (chats := self._tool_chats if chat.tools else self._chats) is None:
            advice = "start its workers with --chat-template, or send plain text (--raw, /v1/completions)"
            raise InvalidRequestError(f"{self._why_no_chat}: {advice}", field="messages")
        return chats

    def _describe(self) -> pb.DescribeModelResponse:
        vocabulary = self._vocabulary
        return pb.DescribeModelResponse(
            chat_template=self._source,
            tool_use_template=self._tool_source,
            bos_token=vocabulary.spell(vocabulary.bos),
            eos_token=vocabulary.spell(vocabulary.eos),
            defaults=self._defaults.sampling,
            takes_infill=vocabulary.infill is not None,
            template_caps=self._tool_chats.capabilities() if self._tool_chats else None,
        )
