"""Checks a request as far as that is possible without running it. Both fronts come through here."""

import math

from kvrelay.errors import ContextLengthError, InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import DEFAULT_SAMPLERS

MAX_N = 128
MAX_CHOICES = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 1024
MAX_SALT_CHARACTERS = 1024
# Of a prompt that mixes texts and token ids, and the files of an infill.
MAX_PIECES = 4096
MAX_BIAS_TEXTS = 4096
MAX_BIAS_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_BREAKERS = 64
MAX_BREAKER_BYTES = 40
MAX_SAMPLERS = 32
# The one entry of a list of samplers that applies none.
NO_SAMPLER = "none"

_INT32_MAX = (1 << 31) - 1
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repeat_penalty": (0.01, 100),
    "repeat_last_n": (-1, _INT32_MAX),
    "typical_p": (0, 1),
    "top_n_sigma": (-1000, 1000),
    "min_keep": (0, _INT32_MAX),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dynatemp_range": (0, 100),
    "dynatemp_exponent": (0, 100),
    "dry_multiplier": (0, 1000),
    "dry_base": (0, 1000),
    "dry_allowed_length": (0, _INT32_MAX),
    "dry_penalty_last_n": (-1, _INT32_MAX),
    "mirostat": (0, 2),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 10),
    "min_tokens": (0, _INT32_MAX),
}


def _in_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise InvalidRequestError(f"{field} must be from {low:g} to {high:.10g}, not {value:.10g}", field=field)


def choices_per_prompt(request: pb.GenerateRequest) -> int:
    return request.n if request.HasField("n") else 1


def _check_prompt(prompt: pb.Prompt) -> None:
    has_pieces = any(piece.text or piece.tokens.ids for piece in prompt.mixed.pieces)
    if not (prompt.text or prompt.tokens.ids or has_pieces or prompt.WhichOneof("kind") in ("chat", "infill")):
        raise InvalidRequestError("the prompt is empty", field="prompt")
    if max(len(prompt.mixed.pieces), len(prompt.infill.files)) > MAX_PIECES:
        raise InvalidRequestError(f"the prompt has more than {MAX_PIECES} pieces or files", field="prompt")


def check_request(request: pb.GenerateRequest) -> None:
    """Raises InvalidRequestError for a request that no model could answer."""
    for prompt in request.prompts or [pb.Prompt()]:
        _check_prompt(prompt)
    _in_range("n", choices_per_prompt(request), 1, MAX_N)
    if (choices := len(request.prompts) * choices_per_prompt(request)) > MAX_CHOICES:
        raise InvalidRequestError(f"prompts times n is {choices}, above the limit of {MAX_CHOICES}", field="prompt")
    for name in ("max_tokens", "n_indent", "t_max_predict_ms"):
        if (value := getattr(request, name)) < 0:
            raise InvalidRequestError(f"{name} must be 0 or more, not {value}", field=name)
    _in_range("logprobs", request.logprobs, 0, MAX_LOGPROBS)
    _in_range("prompt_logprobs", request.prompt_logprobs, 0, MAX_LOGPROBS)
    if len(request.stop) > MAX_STOPS or any(not 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop):
        raise InvalidRequestError(
            f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters", field="stop"
        )
    check_salt(request.cache_salt)
    if request.HasField("resume"):
        started = request.resume.started
        if not (started.weights and started.request_id.isalnum() and len(started.request_id) <= 64):
            raise InvalidRequestError("resume needs the Started event of the broken stream", field="resume")
        if not all(map(math.isfinite, request.resume.mirostat_mu.values())):
            raise InvalidRequestError("resume has a mirostat_mu that is not finite", field="resume")
    check_sampling(request.sampling)


def check_salt(cache_salt: str) -> None:
    if len(cache_salt) > MAX_SALT_CHARACTERS:
        raise InvalidRequestError(f"cache_salt has more than {MAX_SALT_CHARACTERS} characters", field="cache_salt")


def check_sampling(sampling: pb.Sampling) -> None:
    """Raises InvalidRequestError for a setting that is out of its range."""
    for field, value in sampling.ListFields():
        if field.name in _SAMPLING_RANGES:
            _in_range(field.name, value, *_SAMPLING_RANGES[field.name])
    if sampling.top_k < -1:  # other servers spell "off" as -1
        raise InvalidRequestError(f"top_k must be 0 (off) or more, not {sampling.top_k}", field="top_k")
    for bias in sampling.logit_bias.values():
        _in_range("logit_bias", bias, -100, 100)
    for bias in sampling.text_bias.values():
        _in_range("text_bias", bias, -100, 100)
    if len(sampling.text_bias) > MAX_BIAS_TEXTS or any(len(text) > MAX_BIAS_CHARACTERS for text in sampling.text_bias):
        message = f"text_bias takes up to {MAX_BIAS_TEXTS} texts of up to {MAX_BIAS_CHARACTERS} characters"
        raise InvalidRequestError(message, field="text_bias")
    if len(sampling.stop_token_ids) > MAX_STOP_TOKENS:
        raise InvalidRequestError(f"stop_token_ids has more than {MAX_STOP_TOKENS} entries", field="stop_token_ids")
    breakers = sampling.dry_sequence_breakers
    if len(breakers) > MAX_BREAKERS or any(len(text.encode()) > MAX_BREAKER_BYTES for text in breakers):
        message = f"dry_sequence_breakers takes up to {MAX_BREAKERS} strings of up to {MAX_BREAKER_BYTES} bytes"
        raise InvalidRequestError(message, field="dry_sequence_breakers")
    if len(sampling.samplers) > MAX_SAMPLERS or not set(sampling.samplers) <= {*DEFAULT_SAMPLERS, NO_SAMPLER}:
        message = f"samplers takes up to {MAX_SAMPLERS} of the names {', '.join(DEFAULT_SAMPLERS)}"
        raise InvalidRequestError(message, field="samplers")


def check_bias_tokens(sampling: pb.Sampling, n_vocab: int) -> None:
    """Raises InvalidRequestError if the settings name a token that the model does not have."""
    for field in ("logit_bias", "stop_token_ids"):
        for token in getattr(sampling, field):
            if not 0 <= token < n_vocab:
                message = f"token id {token} is out of range: ids run from 0 to {n_vocab - 1}"
                raise InvalidRequestError(message, field=field)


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
