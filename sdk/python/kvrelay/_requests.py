"""Turns the SDK's arguments into request messages."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from kvrelay._chat import ChatOptions, Json, blaming, chat, json_text
from kvrelay.errors import InvalidRequestError
from kvrelay.types import Infill
from kvrelay.v1 import inference_pb2 as pb

T = TypeVar("T", bound=Message)

# Text, token ids, or ids with texts among them.
Prompt = str | Sequence[int | str] | Infill
Prompts = Prompt | Sequence[Prompt]


class GenerateOptions(ChatOptions, total=False):
    """None is the same as leaving an option out."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    text_bias: Mapping[str, float] | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    repeat_last_n: int | None
    typical_p: float | None
    top_n_sigma: float | None
    min_keep: int | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    samplers: Sequence[str] | None
    post_sampling_probs: bool | None
    n_indent: int | None
    t_max_predict_ms: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    prompt_logprobs: int | None
    # Lower goes sooner.
    priority: int | None
    n: int | None
    json_schema: Json | str | None
    # False loosens what cannot be enforced of `json_schema`, where the default refuses it.
    strict: bool | None
    grammar: str | None
    regex: str | None
    cache_salt: str | None
    decode_worker: str | None
    prefill_worker: str | None
    window: int | None
    keep: int | None


_CONSTRAINTS = ("json_schema", "grammar", "regex")
_WINDOW = {"window": "size", "keep": "keep"}


def _is_token(item: object) -> bool:
    return not isinstance(item, Infill) and not hasattr(item, "__len__")


def _prompt(given: Any) -> pb.Prompt:
    if isinstance(given, str):
        return pb.Prompt(text=given)
    if isinstance(given, Infill):
        files = [pb.InfillFile(name=name, text=text) for name, text in given.files]
        return pb.Prompt(infill=pb.Infill(prefix=given.prefix, suffix=given.suffix, middle=given.middle, files=files))
    if not any(isinstance(item, str) for item in given):
        return pb.Prompt(tokens=pb.TokenIds(ids=given))
    pieces: list[pb.PromptPiece] = []
    for item in given:
        if isinstance(item, str):
            pieces.append(pb.PromptPiece(text=item))
        elif pieces and pieces[-1].HasField("tokens"):
            pieces[-1].tokens.ids.append(item)
        else:
            pieces.append(pb.PromptPiece(tokens=pb.TokenIds(ids=[item])))
    return pb.Prompt(mixed=pb.MixedPrompt(pieces=pieces))


def _raw_prompts(given: Any) -> list[pb.Prompt]:
    """One prompt or several. A list that has a bare token id is one prompt."""
    if isinstance(given, str | Infill):
        return [_prompt(given)]
    if isinstance(given, bytes) or any(isinstance(item, Mapping) for item in given[:1]):
        raise TypeError("it must be text or token ids; pass a chat as messages=")
    return [_prompt(given)] if not len(given) or any(map(_is_token, given)) else list(map(_prompt, given))


def prompts(prompt: Prompts | None, options: ChatOptions) -> list[pb.Prompt]:
    if (prompt is None) == (options.get("messages") is None):
        raise InvalidRequestError("give either a prompt or messages", field="prompt")
    if prompt is None:
        return [pb.Prompt(chat=chat(options))]
    for name in ChatOptions.__annotations__:
        if options.get(name):
            raise InvalidRequestError(f"{name} needs messages, not a prompt", field=name)
    with blaming("prompt"):
        return _raw_prompts(prompt)


def check_names(options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    if unknown := options.keys() - known.keys():
        raise TypeError(f"unknown option {min(unknown)!r}")


def generate(prompt: Prompts | None, options: GenerateOptions) -> pb.GenerateRequest:
    check_names(options, GenerateOptions.__annotations__)
    request = pb.GenerateRequest(prompts=prompts(prompt, options), rebind=True)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if len(constraints := [name for name in _CONSTRAINTS if name in given]) > 1:
        raise InvalidRequestError(f"give only one of {' and '.join(constraints)}", field=constraints[1])
    for name, value in given.items():
        with blaming(name):
            if name in _CONSTRAINTS:
                setattr(request.constraint, name, json_text(value))
            elif name == "strict":
                request.constraint.strict = value
            elif name == "dry_sequence_breakers" and not value:
                request.sampling.dry_sequence_breakers.append("")  # an empty list would mean the default ones
            elif name in pb.Sampling.DESCRIPTOR.fields_by_name:
                if isinstance(value, str):  # protobuf would take it for a list of letters
                    raise TypeError("it cannot be a string")
                request.sampling.MergeFrom(pb.Sampling(**{name: value}))
            elif name in _WINDOW:
                setattr(request.window, _WINDOW[name], value)
            elif name == "stop":
                request.stop.extend([value] if isinstance(value, str) else value)
            elif name not in ChatOptions.__annotations__:
                setattr(request, name, value)
    return request


def tokenize(
    text: str | None, model: str | None, add_special: bool, parse_special: bool, options: ChatOptions
) -> pb.TokenizeRequest:
    check_names(options, ChatOptions.__annotations__)
    prompt = prompts(text, options)[0]
    request = pb.TokenizeRequest(prompt=prompt, add_special=add_special, parse_special=parse_special)
    return _fill(request, model=model)


def render(model: str | None, options: ChatOptions) -> pb.TokenizeRequest:
    request = tokenize(None, model, True, True, options)
    request.with_text = True
    return request


def _fill(request: T, **fields: Any) -> T:
    for name, value in fields.items():
        with blaming(name):
            request.MergeFrom(type(request)(**{name: value}))
    return request


def embed(inputs: Prompts, **fields: Any) -> pb.EmbedRequest:
    with blaming("inputs"):
        request = pb.EmbedRequest(inputs=_raw_prompts(inputs))
    return _fill(request, **fields)


def rerank(documents: Sequence[str], **fields: Any) -> pb.RerankRequest:
    if isinstance(documents, str):
        raise InvalidRequestError("documents must be a list of strings, not a string", field="documents")
    return _fill(pb.RerankRequest(), documents=documents, **fields)


def describe_model(model: str | None) -> pb.DescribeModelRequest:
    return _fill(pb.DescribeModelRequest(), model=model)


def detokenize(tokens: Sequence[int], model: str | None) -> pb.DetokenizeRequest:
    return _fill(pb.DetokenizeRequest(), tokens=tokens, model=model)


def save_state(prompt: Prompt | None, model: str | None, salt: str | None, options: ChatOptions) -> pb.SaveStateRequest:
    check_names(options, ChatOptions.__annotations__)
    if len(given := prompts(prompt, options)) > 1:
        raise InvalidRequestError("a state file holds one prompt", field="prompt")
    return pb.SaveStateRequest(model=model or "", prompt=given[0], cache_salt=salt or "")
