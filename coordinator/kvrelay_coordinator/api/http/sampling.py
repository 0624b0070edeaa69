"""Reads a request's sampling settings, under the names of OpenAI, llama-server and vLLM."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.sampling import DEFAULT_SAMPLERS
from kvrelay_coordinator.api.http.fields import Array, Body, Int32, Int64, Json, empty, named
from kvrelay_coordinator.core.lifecycle import validation

# llama-server's letters for samplers, and its names for them without their dashes and underscores.
_SAMPLER_LETTERS = dict(zip("edskypmxt", DEFAULT_SAMPLERS, strict=True))
_SAMPLER_NAMES = {name.replace("_", ""): name for name in DEFAULT_SAMPLERS}
_SAMPLER_NAMES |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}
# The settings that mean nothing while their sampler is off.
_DETAILS = {
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    "xtc_probability": ("xtc_threshold",),
    "dynatemp_range": ("dynatemp_exponent",),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
}


def _bias_pairs(given: Any) -> Any:
    """Takes OpenAI's object, or llama-server's list of pairs, in which false bans a token."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("-?[0-9]{1,20}", key) else key, value] for key, value in given.items()]
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise ValueError("must map token ids or texts to numbers, or list such pairs")
    return [(token, -100.0 if value is False else value) for token, value in given]


def _spelled_out(samplers: object) -> object:
    return [_SAMPLER_LETTERS.get(letter, "") for letter in samplers[:64]] if isinstance(samplers, str) else samplers


class Sampling(Body):
    """The fields of the Sampling message, as a body has them."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = named("repeat_penalty", "repetition_penalty")
    repeat_last_n: Int32 | None = None
    logit_bias: Annotated[Array[tuple[Int32 | str, float]], BeforeValidator(_bias_pairs)] = empty()
    ignore_eos: bool = False
    typical_p: float | None = None
    top_n_sigma: float | None = None
    min_keep: Int32 | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Int32 | None = None
    dry_penalty_last_n: Int32 | None = None
    dry_sequence_breakers: Array[str] | None = None
    mirostat: Int32 | None = named("mirostat", "mirostat_mode")
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    samplers: Annotated[Array[str], Field(max_length=64), BeforeValidator(_spelled_out)] = empty()
    min_tokens: Int32 | None = None
    stop_token_ids: Array[Int32] = empty()
    post_sampling_probs: bool = False

    def _message(self) -> pb.Sampling:
        # As llama-server does, skip the samplers that are not known: interfaces list every server's.
        samplers = [name for given in self.samplers if (name := _SAMPLER_NAMES.get(re.sub("[-_]", "", given.lower())))]
        fields: Json = dict(self) | {
            "seed": None if self.seed == -1 else self.seed,
            "logit_bias": {token: bias for token, bias in self.logit_bias if isinstance(token, int)},
            "text_bias": {text: bias for text, bias in self.logit_bias if isinstance(text, str)},
            "samplers": [validation.NO_SAMPLER] if self.samplers and not samplers else samplers,
            "dry_sequence_breakers": [""] if self.dry_sequence_breakers == [] else self.dry_sequence_breakers,
        }
        return pb.Sampling(**fields)

    @classmethod
    def message(cls, values: Json) -> pb.Sampling:
        """Reads a body's settings. A bad one is dropped if its sampler is off, since interfaces send all they have."""
        try:
            validation.check_sampling(sampling := cls.read(values)._message())
        except InvalidRequestError:
            switches = {name: values.get(cls.names_in(values).get(name, name)) for name in _DETAILS}
            unused = [detail for name, switch in switches.items() if not switch for detail in _DETAILS[name]]
            return cls.read(values | dict.fromkeys(unused))._message()
        return sampling
