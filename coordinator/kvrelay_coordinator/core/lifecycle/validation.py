"""Checks a request as far as that is possible without running it. Both fronts come through here."""

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb

MAX_N = 128
MAX_CHOICES = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 1024
MAX_SALT_CHARACTERS = 1024


def _in_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise InvalidRequestError(f"{field} must be from {low:g} to {high:.10g}, not {value:.10g}", field=field)


def choices_per_prompt(request: pb.GenerateRequest) -> int:
    return request.n if request.HasField("n") else 1


def check_request(request: pb.GenerateRequest) -> None:
    if not request.prompts or not all(prompt.WhichOneof("kind") for prompt in request.prompts):
        raise InvalidRequestError("the prompt is empty", field="prompt")
    for prompt in request.prompts:
        if not (prompt.text or prompt.tokens.ids or prompt.HasField("chat")):
            raise InvalidRequestError("the prompt is empty", field="prompt")
    _in_range("n", choices_per_prompt(request), 1, MAX_N)
    if (choices := len(request.prompts) * choices_per_prompt(request)) > MAX_CHOICES:
        raise InvalidRequestError(f"prompts times n is {choices}, above the limit of {MAX_CHOICES}", field="prompt")
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise InvalidRequestError(f"max_tokens must be at least 1, not {request.max_tokens}", field="max_tokens")
    _in_range("logprobs", request.logprobs, 0, MAX_LOGPROBS)
    if len(request.stop) > MAX_STOPS or any(not 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
        raise InvalidRequestError(
            f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters", field="stop"
        )
    if len(request.cache_salt) > MAX_SALT_CHARACTERS:
        raise InvalidRequestError(f"cache_salt has more than {MAX_SALT_CHARACTERS} characters", field="cache_salt")
    if request.HasField("resume"):
        started = request.resume.started
        if not (started.weights and started.request_id.isalnum() and len(started.request_id) <= 64):
            raise InvalidRequestError("resume needs the Started event of the broken stream", field="resume")
    _check_sampling(request.sampling)


def _check_sampling(sampling: pb.Sampling) -> None:
    _in_range("temperature", sampling.temperature, 0, 100)
    _in_range("top_p", sampling.top_p, 0, 1)
    _in_range("min_p", sampling.min_p, 0, 1)
    _in_range("presence_penalty", sampling.presence_penalty, -2, 2)
    _in_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    if sampling.top_k < -1:  # other servers spell "off" as -1
        raise InvalidRequestError(f"top_k must be 0 (off) or more, not {sampling.top_k}", field="top_k")
    if sampling.HasField("repeat_penalty"):
        _in_range("repeat_penalty", sampling.repeat_penalty, 0.01, 100)
    for bias in sampling.logit_bias.values():
        _in_range("logit_bias", bias, -100, 100)


def check_bias_tokens(sampling: pb.Sampling, n_vocab: int) -> None:
    for token in sampling.logit_bias:
        if not 0 <= token < n_vocab:
            message = f"token id {token} is out of range: ids run from 0 to {n_vocab - 1}"
            raise InvalidRequestError(message, field="logit_bias")


def token_budget(request: pb.GenerateRequest, prompt: pb.Prompt, n_prompt: int, context_tokens: int) -> int:
    """The most tokens that an answer to this prompt may have, if the two may have `context_tokens` together."""
    field = "messages" if prompt.HasField("chat") else "prompt"
    if not n_prompt:
        raise InvalidRequestError("the prompt has no tokens", field=field)
    if n_prompt >= context_tokens:
        raise ContextLengthError(
            f"the prompt has {n_prompt} tokens, but the maximum context length is {context_tokens} tokens, "
            "the answer included",
            field=field,
            prompt_tokens=n_prompt,
            context_tokens=context_tokens,
        )
    room = context_tokens - n_prompt
    return min(room, request.max_tokens) if request.HasField("max_tokens") else room
