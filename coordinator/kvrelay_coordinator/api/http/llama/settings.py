"""Sampling settings as llama-server reports them."""

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import DEFAULT_SAMPLERS, value_of
from kvrelay_coordinator.api.http.fields import Json

# llama-server's seed for "a random one".
_RANDOM_SEED = 0xFFFFFFFF


def _given(sampling: pb.Sampling) -> Json:
    settings = {
        field.name: value if isinstance(value, int | float) else list(value) for field, value in sampling.ListFields()
    }
    settings.pop("text_bias", None)
    return settings | {"logit_bias": [{"token": token, "bias": bias} for token, bias in sampling.logit_bias.items()]}


def _limit(max_tokens: int) -> Json:
    return {"n_predict": max_tokens, "max_tokens": max_tokens}


def of_request(request: pb.GenerateRequest, seed: int) -> Json:
    """What a request set, and the seed that it got. For the rest, the model's defaults applied."""
    limit = _limit(request.max_tokens if request.HasField("max_tokens") else -1)
    return _given(request.sampling) | limit | {"seed": seed, "stop": list(request.stop), "n_probs": request.logprobs}


def of_model(defaults: pb.Sampling, max_tokens: int, seed: int) -> Json:
    """What a request gets if it sets nothing. -1 is no limit, and a random seed."""
    numbers = {
        field.name: value_of(defaults, field.name) for field in pb.Sampling.DESCRIPTOR.fields if field.has_presence
    }
    settings = numbers | {"samplers": list(DEFAULT_SAMPLERS)} | _given(defaults) | _limit(max_tokens)
    return settings | {"seed": _RANDOM_SEED if seed == -1 else seed}
