"""What a request's sampling settings mean, as far as coordinators and workers must agree on it."""

from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.limits import ENDLESS_TOKENS, REPEAT_WINDOW_TOKENS

DEFAULT_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
# All that a worker without FEATURE_FULL_SAMPLING applies, in its order.
_BASIC_SAMPLERS = ("penalties", "top_k", "top_p", "min_p", "temperature")
# Every other default is zero.
_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": REPEAT_WINDOW_TOKENS,
    "typical_p": 1.0,
    "xtc_threshold": 0.1,
    "dynatemp_exponent": 1.0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": 64,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
}


def value_of(sampling: pb.Sampling, name: Any) -> Any:
    """A numeric setting, or its default."""
    return getattr(sampling, name) if sampling.HasField(name) else _DEFAULTS.get(name, 0)


def merged(defaults: pb.Sampling, asked: pb.Sampling) -> pb.Sampling:
    """A request's settings over a model's. Its lists replace the model's, where protobuf would join them."""
    settings = pb.Sampling()
    settings.CopyFrom(defaults)
    if asked.samplers:
        settings.ClearField("samplers")
    if asked.dry_sequence_breakers:
        settings.ClearField("dry_sequence_breakers")
    settings.MergeFrom(asked)
    return settings


def _window(sampling: pb.Sampling, name: str) -> int:
    tokens: int = value_of(sampling, name)
    return ENDLESS_TOKENS if tokens < 0 else tokens


def repeat_window_tokens(sampling: pb.Sampling) -> int:
    """How far the repeat penalty looks back. Zero if it is off."""
    return _window(sampling, "repeat_last_n") if value_of(sampling, "repeat_penalty") != 1 else 0


def dry_window_tokens(sampling: pb.Sampling) -> int:
    """How far DRY looks back. Zero if it is off."""
    return _window(sampling, "dry_penalty_last_n") if sampling.dry_multiplier else 0


def lookback_tokens(sampling: pb.Sampling) -> int:
    """How many of a prompt's last tokens a sampler is given. Never zero."""
    return max(REPEAT_WINDOW_TOKENS, repeat_window_tokens(sampling), dry_window_tokens(sampling))


def _with_effect(sampling: pb.Sampling, names: tuple[str, ...]) -> list[str]:
    has_effect = {
        "penalties": repeat_window_tokens(sampling) or sampling.presence_penalty or sampling.frequency_penalty,
        "dry": dry_window_tokens(sampling),
        "top_n_sigma": sampling.top_n_sigma > 0,
        "top_k": sampling.top_k > 0,
        "typ_p": value_of(sampling, "typical_p") < 1,
        "top_p": value_of(sampling, "top_p") < 1,
        "min_p": sampling.min_p > 0,
        "xtc": sampling.xtc_probability > 0 and value_of(sampling, "xtc_threshold") <= 0.5,
        "temperature": value_of(sampling, "temperature") != 1 or sampling.dynatemp_range > 0,
    }
    return [name for name in names if has_effect.get(name)]


def active_samplers(sampling: pb.Sampling) -> list[str]:
    """The samplers that have an effect, in their order. Mirostat replaces all but the temperature."""
    return _with_effect(sampling, ("temperature",) if sampling.mirostat else (*sampling.samplers,) or DEFAULT_SAMPLERS)


def needs_full_sampling(sampling: pb.Sampling) -> bool:
    """Whether a worker without FEATURE_FULL_SAMPLING would answer otherwise. A setting that is off needs nothing."""
    return bool(
        active_samplers(sampling) != _with_effect(sampling, _BASIC_SAMPLERS)
        or (value_of(sampling, "repeat_penalty") != 1 and repeat_window_tokens(sampling) != REPEAT_WINDOW_TOKENS)
        or sampling.dynatemp_range > 0
        or sampling.mirostat
        or sampling.min_keep > 1
        or sampling.min_tokens
        or sampling.stop_token_ids
        or sampling.post_sampling_probs
    )
